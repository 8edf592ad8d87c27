"""The traits of each architecture that has any, by its folder in `transformers.models`. `make sweep` tries them all."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

_MODELS = "transformers.models."


@dataclass(frozen=True)
class Family:
    package: str = ""  # that of its files; empty for code that derives from no model of transformers
    encoder: bool = False  # It is causal only with `is_decoder`. Masked language models need not say so.
    # What can run on real tokens only: whole layers where nothing but attention mixes positions.
    skips: Literal["layers", "feed-forward blocks"] | None = None
    hybrid: bool = False  # Gated delta layers mix positions too, and must be told where the sequences lie.
    # How it numbers its tokens when it is given no positions: by column, by its mask, or as RoBERTa does.
    positions: Literal["columns", "real tokens", "after the padding id"] = "columns"
    mixes_padding: bool = False  # A padded position's result depends on other padded positions'.
    sparse: bool = False  # It picks each query's keys, and under sdpa hides the others with a bool mask.
    needs_ids: bool = False  # It does more with its token ids than to look them up.
    relays: bool = False  # Its multimodal model hands its text model's output on as it is.
    own_loss: bool = False  # Its head edits the logits, or scores them in a way of its own.
    passes_loop: bool = False  # It has a `generate` of its own, which hands `custom_generate` on to transformers'.
    tests_mask_type: bool = False  # It asks whether its mask is a tensor.
    own_attention: tuple[str, ...] = ()  # classes that look as if they called the attention interface, and do not
    block_sparse: tuple[str, ...] = ()  # classes that build their mask only for eager and sdpa
    keeps_bits: bool = False  # It has a patch of its own, and no other part is fused.
    pools_padding: bool = False  # Real positions read padded ones.

    @property
    def token_wise(self) -> bool:
        return self.skips == "layers"


_TOKEN_WISE = """
    afmoe albert apertus apertus1p5 arcee aria axk1 beam bert bert_generation biogpt bitnet camembert codegen cohere
    cohere2 cohere2_moe cohere_compass cosmos3_edge ctrl cwm data2vec dbrx deepseek_v2 deepseek_v3 diffllama
    distilbert dots1 electra emu3 ergo ernie ernie4_5 ernie4_5_moe eurobert exaone4 exaone_moe flex_olmo flint gemma
    gemma2 gemma3 gemma3n gemma4 gemma4_unified glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glm_ocr
    gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_docling granite_swa granitemoe granitemoe_swa
    granitemoeshared gte helium hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl hy_v3 hyperclovax jais2 jetmoe
    jina_embeddings_v3 kolibri1 laguna llama longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2
    ministral ministral3 mistral mistral4 mixtral modernbert modernbert_decoder molmo2 molmo3 muse_glimmer
    muse_spark nanochat nemotron nomic_bert olmo olmo2 olmo3 olmoe openai_privacy_filter opt persimmon phi phi3
    qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe roberta roberta_prelayernorm roc_bert
    seed_oss smollm3 solar_open splinter stablelm starcoder2 ultrabert vaultgemma xlm_roberta xlm_roberta_xl youtu
"""
# Hybrids, encoder-decoders, and models that read their mask themselves.
_FEED_FORWARD_ONLY = """
    bailing_hybrid bamba bart blenderbot blenderbot_small bloom doge dory embedding_gemma2 falcon falcon_h1 gpt_neo
    gpt_neox_japanese granitemoehybrid hrm_text inkling inkling2 inkling2_loop jamba kimi_linear lfm2
    lfm2_moe lfm3 llama4 m2m_100 marian mbart minimax minimax_m3_vl mllama mpt mt5 nemotron_h pegasus
    phi4_multimodal plbart t5 t5gemma t5gemma2 umt5 whisper xglm zamba zamba2 zaya
"""
_SPARSE = """
    axk2 deepseek_v32 deepseek_v4 dots3_note glm5_next glm_moe_dsa hy_v4 hy_v4_vl kolibri1_1 mistral_large4 qwen4
    qwen4_exp qwen4_moe
"""
_RELAYING = """
    audioflamingo3 fuyu gemma3 gemma4 gemma4_unified glmasr got_ocr2 granite_speech granite_speech_plus llava
    mistral3 moss_transcribe_diarize musicflamingo qwen2_5_vl qwen2_audio qwen2_vl qwen3_5 qwen3_5_moe qwen3_asr
    qwen3_vl qwen3_vl_moe voxtral
"""
_TRAITS: tuple[tuple[str, dict[str, Any]], ...] = (
    (_TOKEN_WISE, {"skips": "layers"}),
    (_FEED_FORWARD_ONLY, {"skips": "feed-forward blocks"}),
    ("lara_mini olmo_hybrid qwen3_5 qwen3_5_moe qwen3_next", {"skips": "layers", "hybrid": True}),
    (_RELAYING, {"relays": True}),
    (
        "camembert data2vec roberta roberta_prelayernorm xlm_roberta xlm_roberta_xl",
        {"positions": "after the padding id"},
    ),
    ("opt", {"positions": "real tokens"}),
    ("doge falcon inkling inkling2 inkling2_loop", {"mixes_padding": True}),
    ("mobilebert prophetnet", {"own_loss": True}),
    (_SPARSE, {"skips": "feed-forward blocks", "sparse": True}),
    ("gemma3n gemma4", {"needs_ids": True}),
    ("whisper", {"passes_loop": True}),
    ("bert_generation openai_privacy_filter", {"encoder": True}),
    ("ctrl diffusion_gemma pix2struct weathernext2", {"tests_mask_type": True}),
    ("bigbird_pegasus", {"own_attention": ("BigBirdPegasusEncoderAttention",)}),
    ("gemma3n", {"own_attention": ("Gemma3nAudioAttention", "Gemma3nAudioConformerAttention")}),
    ("gemma4", {"own_attention": ("Gemma4AudioAttention",)}),
    ("siglip2", {"own_attention": ("Siglip2MultiheadAttentionPoolingHead",)}),
    ("minimax_m3_vl", {"block_sparse": ("MiniMaxM3VLAttention",)}),
    ("blt", {"pools_padding": True}),
    ("rwkv xlstm", {"keeps_bits": True}),
)
_UNKNOWN = Family(tests_mask_type=True)


def family_of(member: object) -> Family:
    """The row for a model, one of its parts or its config, or for the class of one."""
    return _row(member if isinstance(member, type) else type(member))


@functools.cache
def _row(kind: type) -> Family:
    file = next((it.__module__ for it in kind.__mro__ if it.__module__.startswith(_MODELS)), None)
    if file is None:
        return _UNKNOWN
    name = file.split(".")[2]
    traits = {field: it for names, fields in _TRAITS if name in names.split() for field, it in fields.items()}
    return Family(f"{_MODELS}{name}.", **traits)
