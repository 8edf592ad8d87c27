"""GSA's config, with the keys that flash-linear-attention writes."""

from typing import Any

from ..recurrent.config import RecurrentConfig


class GSAConfig(RecurrentConfig):
    """A Gated Slot Attention model.

    Args:
        num_kv_heads: How many heads keep slots; it divides `num_heads`. None is all.
        num_slots: Slots per head. None is the size of a key.
        expand_k: The width of the queries, as a multiple of `hidden_size`.
        gate_logit_normalizer: The log decay is `logsigmoid(logit)` divided by this.
        feature_map: The activation of queries and keys: "swish", "relu" or "t2r" (a linear layer, then relu).
        intermediate_size: The MLP's width. None is 2/3 of `hidden_ratio * hidden_size`, rounded up to 256.
        elementwise_affine: Whether the norm of the attention's output has a weight.
        output_norm: Whether the attention's output passes a SiLU and that norm at all.
        use_short_conv: Whether queries, keys and values pass a causal convolution over `conv_size` tokens.
    """

    model_type = "gsa"

    vocab_size: int = 32000
    hidden_size: int = 2048
    num_hidden_layers: int = 24
    num_heads: int = 4
    num_kv_heads: int | None = None
    num_slots: int | None = 64
    expand_k: float = 1
    expand_v: float = 1
    gate_logit_normalizer: float = 8
    feature_map: str = "swish"
    hidden_act: str = "swish"
    hidden_ratio: float | None = 4
    intermediate_size: int | None = None
    elementwise_affine: bool | None = True
    output_norm: bool = True
    norm_eps: float = 1e-6
    use_short_conv: bool = False
    conv_size: int = 4
    initializer_range: float = 0.02
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    pad_token_id: int | None = None
    tie_word_embeddings: bool = False
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        # It marks the 2024 layout, which is converted on loading and never saved. Only that code read `use_norm`.
        if kwargs.pop("norm_first", None) is not None and not kwargs.get("use_norm", True):
            self.output_norm = bool(self.elementwise_affine)  # If it has a weight, the checkpoint shows whether it ran.
        # flash-linear-attention's constructor spells these two so.
        self.expand_k, self.expand_v = kwargs.pop("exapnd_k", self.expand_k), kwargs.pop("exapnd_v", self.expand_v)
        super().__post_init__(**kwargs)

    def _check(self) -> None:
        optional = ("num_kv_heads", "num_slots", "intermediate_size")
        self._require_counts("vocab_size", "hidden_size", "num_hidden_layers", "num_heads", optional=optional)
        self._require_positive("expand_k", "gate_logit_normalizer", "norm_eps", "initializer_range")
        if self.hidden_ratio is not None:
            self._require_positive("hidden_ratio")
        self._require_one_of(
            expand_v=(1,),
            feature_map=("swish", "relu", "t2r"),
            hidden_act=("swish", "silu"),
            attn=(None,),
            attnres_block_size=(None,),
            use_rope=(False, None),
            use_l2warp=(False, None),
        )
        if self.hidden_size % self.num_heads or round(self.hidden_size * self.expand_k, 6) % self.num_heads:
            raise ValueError(f"config.num_heads={self.num_heads} must divide hidden_size, and it times expand_k")
        if self.num_heads % (self.num_kv_heads or 1):
            raise ValueError(f"config.num_kv_heads={self.num_kv_heads} must divide num_heads={self.num_heads}")
        if self.use_short_conv and (type(self.conv_size) is not int or self.conv_size < 2):
            raise ValueError(f"config.conv_size must be an integer of at least 2, got {self.conv_size!r}")

    def _head_sizes(self) -> tuple[int, int, int, int]:
        """The number of heads that keep slots, and the size of a head's key, its value and its slots."""
        key = round(self.hidden_size * self.expand_k) // self.num_heads
        return self.num_kv_heads or self.num_heads, key, self.hidden_size // self.num_heads, self.num_slots or key
