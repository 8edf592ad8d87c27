import json
import shutil

import pytest
import tokenizers
import torch
import transformers

from optimum.attune.backends.reference import ReferenceBackend
from optimum.attune.benchmarking.model_bench import measure, text
from optimum.attune.benchmarking.results import load_run
from tests.patches.spies import attention_calls

QUICK = ("--batch-size", 2, "--length", 32, "--new-tokens", 3, "--rounds", 2, "--dtype", "float32")
PROSE = "The quick brown fox jumps over the lazy dog.\nPack my box with five dozen jugs.\n"
TINY = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def saved(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**TINY, max_position_embeddings=64, initializer_range=0.3, attention_dropout=0.5)
    return saved(transformers.LlamaForCausalLM(config), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "[red]llama")


@pytest.fixture(autouse=True)
def _short_default_text_and_unchanged_logging(monkeypatch):
    monkeypatch.setattr(text, "default_text", lambda: PROSE)
    monkeypatch.setattr(measure, "TIMED_SECONDS", 0.0)
    verbosity = transformers.logging.get_verbosity()
    yield
    transformers.logging.set_verbosity(verbosity)


def test_json_holds_both_tasks_and_progress_goes_to_stderr(cli, folder, device):
    outcome = cli("bench", folder, *QUICK, "--json")
    result = json.loads(outcome.out)
    assert outcome.code == 0
    assert (result["format"], result["version"]) == ("attune-bench", 1)
    assert torch.device(result["device"]).type == device.type
    assert result["stock_attention"] == "sdpa"
    assert sum(entry["applied"] and entry["patch"] == "attention" for entry in result["report"]["entries"]) == 2

    pair, generation = result["tasks"]["reward_pair"], result["tasks"]["generation"]
    assert (pair["tokens"], pair["padding"]) == (2 * (32 + 4), 0.4375)
    assert generation["tokens"] == generation["agreement"]["equal_tokens"] == 6
    for task in (pair, generation):
        assert task["agreement"]["agrees"]
        assert task["speedup"] == pytest.approx(task["stock"]["seconds"] / task["patched"]["seconds"])
        assert task["stock"]["tokens_per_second"] == pytest.approx(task["tokens"] / task["stock"]["seconds"])
        assert len(task["patched"]["samples"]) == 2
    assert "generation: round 2 of 2" in outcome.err


def test_the_patched_reward_pair_runs_on_real_tokens_only(cli, folder):
    with attention_calls() as calls:
        assert cli("bench", folder, *QUICK).code == 0
    assert calls[0]["cu_seqlens"].tolist() == [0, 32, 36]


def test_an_inexact_first_cosine_is_not_blamed_on_the_patch(cli, folder, monkeypatch):
    errors, cos = iter([0.1]), torch.Tensor.cos
    monkeypatch.setattr(torch.Tensor, "cos", lambda x: cos(x) + next(errors, 0.0))
    assert cli("bench", folder, *QUICK).code == 0
    assert next(errors, None) is None


def test_the_text_output_and_default_sizes_that_fit_the_model(cli, folder):
    outcome = cli("bench", folder, "--dtype", "float32")
    assert outcome.code == 0
    assert outcome.out.startswith(f"{folder}  llama")
    assert " x 64 tokens, 44% padding" in outcome.out
    assert "model.layers.*.self_attn (x2)" in outcome.out
    assert outcome.out.count("results    agree") == 2


SMALL_BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}


@pytest.mark.parametrize(
    ("head", "model_type", "kind"),
    [
        ("MaskedLM", "roberta", "encoder"),
        ("SequenceClassification", "bert", "classifier"),
        ("SequenceClassification", "llama", "classifier"),
        ("SequenceClassification", "bart", "classifier"),
        ("TokenClassification", "distilbert", "classifier"),
        ("QuestionAnswering", "bert", "classifier"),
    ],
)
def test_encoders_and_classifiers_are_measured_up_to_their_last_position(cli, tmp_path, head, model_type, kind):
    sizes = {"vocab_size": 256, **SMALL_BART} if model_type == "bart" else TINY
    config = transformers.AutoConfig.for_model(model_type, **sizes, max_position_embeddings=34)
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(tmp_path)
    tokenizer = byte_tokenizer()
    marks = tokenizers.processors.TemplateProcessing("[ $A ]", special_tokens=[("[", 0), ("]", 2)])
    tokenizer.backend_tokenizer.post_processor = marks
    tokenizer.save_pretrained(tmp_path)

    outcome = cli("bench", tmp_path, "--batch-size", 2, "--rounds", 1, "--dtype", "float32", "--json")
    result = json.loads(outcome.out)
    length = 32 if model_type == "roberta" else 34
    assert (outcome.code, result["kind"], result["length"]) == (0, kind, length)
    errors = {name: list(task["agreement"]["errors"]) for name, task in result["tasks"].items()}
    assert errors == {"training": ["outputs", "gradients"], "inference": ["outputs"]}
    assert result["tasks"]["inference"]["tokens"] == length + 4


def test_an_encoder_skips_padding_and_generates_nothing(cli, tmp_path):
    saved(transformers.BertModel(transformers.BertConfig(**TINY)), tmp_path)
    with attention_calls() as calls:
        outcome = cli("bench", tmp_path, *QUICK)
    assert calls[0]["cu_seqlens"].tolist() == [0, 32, 36]
    assert "Training  one forward of 2 x 32 tokens, 44% padding, and one backward" in outcome.out
    assert "this encoder generates nothing" in outcome.err


def test_what_bench_prints_is_read_as_results(cli, folder, tmp_path):
    (tmp_path / "run.json").write_text(cli("bench", folder, *QUICK, "--json", "--commit", "abcdef1 Do it").out)
    run = load_run(tmp_path / "run.json")
    assert (run.commit, run.subject, run.time is not None) == ("abcdef1", "Do it", True)
    assert [(it.role, it.rounds) for it in run.benchmarks] == [("peer", 2), ("ours", 2)] * 2
    assert "a commit is given as" in cli("bench", folder, "--commit", "main").error


class IgnoresPadding(ReferenceBackend):
    name = "wrong"

    def attention(self, q, k, v, **options):
        return super().attention(q, k, v, **{**options, "key_mask": None})


class WrongBackward(ReferenceBackend):
    name = "wrong"

    def attention(self, q, k, v, **options):
        return super().attention(q, k, 2 * v - v.detach(), **options)


class NotANumber(ReferenceBackend):
    name = "wrong"

    def attention(self, q, k, v, **options):
        return super().attention(q, k, v, **options) * torch.nan


@pytest.mark.parametrize(
    ("backend", "agrees"),
    [(IgnoresPadding, [True, False]), (WrongBackward, [False, True]), (NotANumber, [False, False])],
)
def test_a_wrong_backend_is_caught(cli, folder, with_backend, monkeypatch, backend, agrees):
    with_backend(backend)
    monkeypatch.setenv("ATTUNE_BACKEND", "wrong")
    outcome = cli("bench", folder, *QUICK, "--json")
    assert outcome.code == 1
    assert [task["agreement"]["agrees"] for task in json.loads(outcome.out)["tasks"].values()] == agrees
    assert cli("bench", folder, *QUICK).out.count("DIFFER") == agrees.count(False)


def test_the_checkpoints_own_settings_choose_no_kernel_and_end_no_generation(cli, folder):
    edit_json(folder / "config.json", attn_implementation="eager", eos_token_id=list(range(256)))
    edit_json(folder / "generation_config.json", do_sample=True, num_beams=3, eos_token_id=list(range(256)))
    result = json.loads(cli("bench", folder, *QUICK, "--json").out)
    assert result["stock_attention"] == "sdpa"
    assert result["tasks"]["generation"]["agreement"]["equal_tokens"] == 6


def test_sharded_weights_and_a_model_that_stays_stock(cli, tmp_path):
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=256, hidden_size=16, n_layer=1, n_head=2))
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    byte_tokenizer().save_pretrained(tmp_path)
    outcome = cli("bench", tmp_path, *QUICK)
    assert outcome.code == 0
    assert "stock    attention" in outcome.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--length", "65"], "the model has 64 positions, but --length is 65"),
        (["--length", "100"], "the text has 79 tokens, but --length is 100"),
        (["--new-tokens", "60"], "--new-tokens 60"),
        (["--batch-size", "0"], "--batch-size: must be a whole number from 1 to 4096"),
        (["--device", "abacus"], "--device: there is no 'abacus'"),
        (["--text", "absent.txt"], "cannot read absent.txt"),
    ],
)
def test_bad_options_are_named(cli, folder, arguments, words):
    assert words in cli("bench", folder, *arguments).error


def test_the_users_text_is_the_one_measured(cli, folder, tmp_path):
    (tmp_path / "mine.txt").write_bytes("twenty bytes long!\r\n\r\n".encode("utf-8-sig"))
    outcome = cli("bench", folder, "--text", tmp_path / "mine.txt", "--dtype", "float32", "--json")
    assert json.loads(outcome.out)["length"] == 20


def pickled(folder):
    (folder / "model.safetensors").unlink()
    torch.save({}, folder / "pytorch_model.bin")


def pickled_shard(folder):
    pickled(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "pytorch_model.bin"}}')


def with_own_code(folder):
    (folder / "own.py").write_text("raise SystemExit('the code ran')")
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})


def configured(**fields):
    return lambda folder: edit_json(folder / "config.json", **fields)


SPOILED = {
    "there is no folder": shutil.rmtree,
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "not a valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "cannot read the configuration": configured(model_type="unheard-of"),
    "is a t5 model; only causal": transformers.T5Config().save_pretrained,
    "(num_hidden_layers is 1): they have 2 layers": configured(num_hidden_layers=1),
    "is a whisper model; only causal": transformers.WhisperConfig().save_pretrained,
    "is a vit model; only causal": transformers.ViTConfig().save_pretrained,
    "is quantized": configured(quantization_config={"quant_method": "gptq"}),
    "needs code of its own": with_own_code,
    "has no safetensors weights": pickled,
    "never unpickles": pickled_shard,
    "holds an adapter": lambda folder: (folder / "adapter_config.json").write_text("{}"),
    "cannot load the weights": lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"),
    "lacks 9 of a causal language model's weights": configured(num_hidden_layers=3),
    "tokenizer": lambda folder: [file.unlink() for file in folder.glob("tokenizer*")],
    "past the model's vocabulary of 8": lambda folder: saved(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**TINY, "vocab_size": 8})), folder
    ),
}


@pytest.mark.parametrize("words", SPOILED)
def test_an_unusable_model_is_refused_with_the_cause(cli, folder, words):
    SPOILED[words](folder)
    assert words in cli("bench", folder).error.replace(str(folder), "")


def test_running_out_of_memory_names_the_remedy(cli, folder, monkeypatch):
    monkeypatch.setattr(measure, "measure", lambda *arguments: torch.empty(2**58))
    assert "out of memory; try a smaller --batch-size" in cli("bench", folder).error
