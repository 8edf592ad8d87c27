import os
import sys

if sys.orig_argv[1:3] == ["-m", __name__]:
    os.environ["TRITON_INTERPRET"] = "1"  # The models are on the CPU. Triton reads this when it is imported.
