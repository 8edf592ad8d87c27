import subprocess
import sys


def test_import_loads_no_model_and_the_name_works_in_either_order():
    script = """
import sys
from transformers.models.git import modeling_git
from optimum import attune
assert "transformers.models.gpt_neo.modeling_gpt_neo" not in sys.modules
from transformers.models.gpt_neo import modeling_gpt_neo
for table in (modeling_git.GIT_SELF_ATTENTION_CLASSES, modeling_gpt_neo.GPT_NEO_ATTENTION_CLASSES):
    assert table["attune"] is table["eager"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
