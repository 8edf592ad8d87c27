"""RWKV-6's config, with the keys of the Hub's Finch repositories."""

from typing import Any

from ..recurrent.config import RecurrentConfig

_FLA_KEYS = ("num_heads", "expand_k", "proj_low_rank_dim", "gate_low_rank_dim")


def is_fla_format(fields: dict[str, Any]) -> bool:
    """flash-linear-attention gives the same model type to a format of its own."""
    return any(key in fields for key in _FLA_KEYS)


class Rwkv6Config(RecurrentConfig):
    """An RWKV-6 model. It has `hidden_size / head_size` heads, whatever a file's `num_attention_heads` says.

    Args:
        intermediate_size: The channel mix's width. None is 3.5 times `hidden_size`, rounded down to 32.
        head_size_divisor: The heads' norm has an epsilon of 1e-5 times its square.
        rescale_every: In float16, the residual stream is halved after this many layers. 0 is never.
        mix_rank: The rank of the token mix. None is the checkpoint's, or else 32 (64 at a `hidden_size` of 4096).
        decay_rank: The rank of the decay. None is the checkpoint's, or else 64 (128 at a `hidden_size` of 4096).
        learned_state: Whether each layer starts from a parameter, `time_state`, in place of zeros.
    """

    model_type = "rwkv6"

    vocab_size: int = 65536
    hidden_size: int = 768
    num_hidden_layers: int = 24
    attention_hidden_size: int | None = None
    head_size: int = 64
    head_size_divisor: float = 8
    intermediate_size: int | None = None
    layer_norm_epsilon: float = 1e-5
    rescale_every: int = 6
    mix_rank: int | None = None
    decay_rank: int | None = None
    learned_state: bool = False
    bos_token_id: int | None = 0
    eos_token_id: int | list[int] | None = 0
    pad_token_id: int | None = None
    tie_word_embeddings: bool = False
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        if is_fla_format(kwargs):
            raise ValueError(
                f"a config with {', '.join(key for key in _FLA_KEYS if key in kwargs)} is in flash-linear-attention's "
                "own RWKV-6 format, which is not supported: it has other tensors and another group-norm epsilon. "
                "Load the original checkpoint (Hub layout or .pth), or import fla to load this one"
            )
        super().__post_init__(**kwargs)

    def _check(self) -> None:
        optional = ("intermediate_size", "mix_rank", "decay_rank")
        self._require_counts("vocab_size", "hidden_size", "num_hidden_layers", "head_size", optional=optional)
        self._require_positive("head_size_divisor", "layer_norm_epsilon")
        self._require_one_of(attention_hidden_size=(None, self.hidden_size))
        if self.hidden_size % self.head_size:
            raise ValueError(f"config.head_size={self.head_size} must divide hidden_size={self.hidden_size}")
        if type(self.rescale_every) is not int:
            raise ValueError(f"config.rescale_every must be an integer, got {self.rescale_every!r}")
