import pytest
import torch
import transformers

from optimum.attune.benchmarking.model_bench import BenchError, measure, tasks, text

WORDS = "Grüße,\n世界\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_marks_and_line_ends_do_not_change_the_text(tmp_path, encoding, line_end):
    (tmp_path / "text").write_bytes(WORDS.replace("\n", line_end).encode(encoding))
    assert text.read_text(tmp_path / "text") == WORDS


def test_a_long_file_is_cut_between_characters(tmp_path):
    (tmp_path / "text").write_bytes("世".encode() * text.MAX_BYTES)
    assert text.read_text(tmp_path / "text") == "世" * (text.MAX_BYTES // 3)


@pytest.mark.parametrize(
    ("content", "words"),
    [("Grüße".encode("cp1252"), r"not UTF-8 text \(at byte 2\)"), (b"a\0b\0", "NUL"), (b" \r\n", "holds no text")],
)
def test_what_is_not_text_is_refused(tmp_path, content, words):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(BenchError, match=words):
        text.read_text(tmp_path / "text")


def test_the_default_text_fills_the_largest_default_batch():
    largest = measure.ACCELERATOR_SIZES[0]
    assert len(text.default_text().split()) > 2 * largest.batch_size * largest.length


def test_the_pair_is_padded_on_the_right_and_prompts_on_the_left():
    tokens, sizes, cpu = torch.arange(1, 101), tasks.Sizes(2, 16, 1), torch.device("cpu")
    chosen, rejected = tasks.RewardPair(tokens, sizes, cpu).batches
    assert chosen.input_ids.tolist() == [list(range(1, 17)), [29, 30] + [0] * 14]
    assert rejected.input_ids.tolist() == [list(range(57, 73)), [85, 86] + [0] * 14]
    assert torch.equal(chosen.attention_mask.bool(), chosen.input_ids > 0)
    assert tasks.Generation(tokens, sizes, cpu).prompts.input_ids.tolist() == [[1, 2, 3, 4], [0, 0, 97, 98]]


def test_relative_error_pools_its_tensors():
    three, four = torch.tensor([3.0]), torch.tensor([4.0])
    assert tasks.relative_error([(three, three), (four, three)]) == pytest.approx(0.2)
    assert tasks.relative_error([(three, three * torch.inf)]) is None


@pytest.mark.parametrize(("free_gib", "shape"), [(78, (8, 2048)), (23, (4, 1024)), (7, (2, 512)), (0, (2, 128))])
def test_default_sizes_follow_the_accelerators_free_memory(monkeypatch, free_gib, shape):
    config = transformers.LlamaConfig(hidden_size=576, intermediate_size=8, num_hidden_layers=24, num_attention_heads=9)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    monkeypatch.setattr(measure, "own_memory", lambda device: (free_gib * 2**30, 80 * 2**30))
    assert measure.default_sizes(model, model.device)[:2] == shape


def test_the_twin_shares_weights_and_leaves_stock_unpatched():
    stock = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    twin, _ = measure.patched_twin(stock)
    assert all(a is b for a, b in zip(stock.parameters(), twin.parameters(), strict=True))
    assert (stock.config._attn_implementation, twin.config._attn_implementation) == ("sdpa", "attune")
