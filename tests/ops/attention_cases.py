"""The table of attention calls that every backend must get right, and the inputs for each."""

import dataclasses
import itertools
import math

import torch


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int = 1
    q_len: int = 70
    k_len: int | None = None
    heads: int = 2
    kv_heads: int | None = None
    head_dim: int = 32
    value_dim: int | None = None
    causal: bool = False
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    padding: tuple[str, ...] = ()  # One of PADDINGS for each row of the batch.
    packed: tuple[int, ...] = ()  # The sequences' lengths.
    sinks: tuple[float, ...] = ()  # Repeated over the heads.
    bias: str | None = None  # Its axes: a letter of "bhqk" for a full one, "1" for a broadcast one.
    bias_hides_with: float | str | None = None
    bias_hides_rows: bool = False
    float32_extras: bool = False  # Sinks and bias stay in float32, as under autocast.
    layout: str = "contiguous"
    spread: float = 1.0  # The standard deviation of q.
    backward: bool = True

    def build(self, device, dtype, seed=0):
        """Return the arguments of `ops.attention`, and the gradient of its output or None."""
        generator = torch.Generator().manual_seed(seed)
        batch = len(self.padding) or self.batch
        q_len = sum(self.packed) or self.q_len
        k_len, kv_heads = self.k_len or q_len, self.kv_heads or self.heads
        value_dim = self.value_dim or self.head_dim
        extras_dtype = torch.promote_types(dtype, torch.float32) if self.float32_extras else dtype

        def normal(*shape):
            return torch.randn(shape, generator=generator)

        def place(x, dtype=None):
            return LAYOUTS[self.layout](x.to(device, dtype))

        arguments = {
            "q": place(normal(batch, q_len, self.heads, self.head_dim) * self.spread, dtype),
            "k": place(normal(batch, k_len, kv_heads, self.head_dim), dtype),
            "v": place(normal(batch, k_len, kv_heads, value_dim), dtype),
            "causal": self.causal,
            "scale": self.scale,
            "window": self.window,
            "softcap": self.softcap,
        }
        if self.padding:
            fraction = torch.arange(k_len) / k_len
            arguments["key_mask"] = place(torch.stack([PADDINGS[kind](fraction) for kind in self.padding]))
        if self.packed:
            bounds = torch.tensor([0, *itertools.accumulate(self.packed)])
            arguments["cu_seqlens"] = place(bounds, torch.int32 if self.layout == "contiguous" else torch.int64)
        if self.sinks:
            arguments["sinks"] = place(torch.tensor(self.sinks).repeat(self.heads)[: self.heads], extras_dtype)
        if self.bias is not None:
            sizes = {"b": batch, "h": self.heads, "q": q_len, "k": k_len, "1": 1}
            bias = normal(*(sizes[axis] for axis in self.bias)).to(extras_dtype)
            arguments["bias"] = place(self._with_hidden_keys(bias, generator))
        return arguments, place(normal(batch, q_len, self.heads, value_dim), dtype) if self.backward else None

    def _with_hidden_keys(self, bias, generator):
        if self.bias_hides_with is None:
            return bias
        hidden = torch.rand(bias.shape, generator=generator) < 0.3
        hidden[..., : bias.shape[-1] // 2] = True  # Whole blocks pass before the first visible key.
        hidden[..., -1] = False
        if self.bias_hides_rows:
            hidden[..., ::3, :] = True
        lowest = self.bias_hides_with == "lowest"
        return bias.masked_fill(hidden, torch.finfo(bias.dtype).min if lowest else self.bias_hides_with)


PADDINGS = {
    "none": lambda at: at >= 0,
    "all": lambda at: at < 0,
    "right": lambda at: at < 0.4,
    "right_a_little": lambda at: at < 0.95,
    "left": lambda at: at >= 0.55,
    "left_a_little": lambda at: at >= 0.07,
    "both": lambda at: (at >= 0.25) & (at < 0.8),
    "gap": lambda at: (at < 0.1) | (at >= 0.93),
    "holes": lambda at: (at * 997).sin() > -0.3,
    "but_one": lambda at: torch.arange(len(at)) == len(at) // 2,
}


def _inside_junk(x, margin=0, step=1):
    """The same values, in a view whose neighbouring memory is NaN, or otherwise wrong."""
    junk = math.nan if x.is_floating_point() else True if x.dtype == torch.bool else 2**30
    whole = x.new_full([size * step + 2 * margin for size in x.shape], junk)
    return whole[tuple(slice(margin, margin + size * step, step) for size in x.shape)].copy_(x)


def _in_order(x, *order):
    if x.ndim != 4:
        return x.t().contiguous().t()
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def _expanded(x, axis):
    return x.narrow(axis, 0, 1).expand_as(x) if x.ndim > max(axis, 1) else x


LAYOUTS = {
    "contiguous": lambda x: x,
    "heads_first": lambda x: _in_order(x, 0, 2, 1, 3),
    "features_first": lambda x: _in_order(x, 3, 1, 0, 2),
    "nan_neighbours": lambda x: _inside_junk(x, margin=1),
    "every_other": lambda x: _inside_junk(x, step=2),
    "expanded_batch": lambda x: _expanded(x, 0),
    "expanded_heads": lambda x: _expanded(x, 2),
}

GROUPED = {"heads": 4, "kv_heads": 2}
SINKS = (0.5, -1.0, 2.0, 3.0, 1.0, 0.0, 4.0, 1.5)
EVERYTHING = {"causal": True, "window": 25, "softcap": 2.0, "sinks": SINKS, "bias": "1hqk", "scale": 0.3, **GROUPED}
DECODE = {"q_len": 1, "k_len": 150, **GROUPED}

# Run in every dtype. Each has enough elements in every gradient for two roundings' errors to be comparable.
EVERY_DTYPE = {
    "dense": Case(),
    "causal": Case(causal=True),
    "padded_causal_grouped": Case(causal=True, padding=("left", "right"), q_len=40, **GROUPED),
    "everything": Case(**EVERYTHING | {"heads": 8}, padding=("holes",), q_len=33, value_dim=16, float32_extras=True),
    "bias_lowest": Case(bias="bhqk", bias_hides_with="lowest", bias_hides_rows=True),
    "decode": Case(**DECODE, backward=False),
}

SMALL = EVERY_DTYPE | {
    # Lengths
    "one_token": Case(q_len=1, causal=True),
    "one_key": Case(k_len=1),
    "whole_blocks": Case(q_len=64, causal=True),
    "several_blocks": Case(q_len=150, causal=True),
    "batch": Case(batch=3, q_len=35, causal=True),
    "fewer_queries": Case(q_len=37, k_len=101),
    "more_queries": Case(q_len=101, k_len=37),
    "fewer_queries_causal": Case(q_len=37, k_len=101, causal=True),
    "more_queries_causal": Case(q_len=101, k_len=37, causal=True),
    # Heads
    "grouped": Case(q_len=40, **GROUPED),
    "one_kv_head": Case(q_len=40, heads=3, kv_heads=1, causal=True),
    "wider_values": Case(head_dim=16, value_dim=64, causal=True),
    "narrower_values": Case(head_dim=64, value_dim=16, causal=True),
    "odd_head_sizes": Case(head_dim=7, value_dim=33),
    "head_size_1": Case(head_dim=1, q_len=40),
    "head_size_256": Case(head_dim=256, q_len=40, causal=True),
    # Scale and soft cap
    "scale": Case(scale=0.37, q_len=40),
    "zero_scale": Case(scale=0.0, causal=True, q_len=40),
    "negative_scale": Case(scale=-0.4, causal=True, q_len=40),
    "negative_scale_padded": Case(scale=-0.4, padding=("holes",), q_len=40),
    "zero_scale_padded": Case(scale=0.0, padding=("holes",), q_len=40),
    "large_scores": Case(spread=30.0, causal=True),
    "softcap": Case(softcap=1.5, q_len=40),
    "softcap_saturated": Case(softcap=5.0, spread=100.0, q_len=40),
    "softcap_far_away": Case(softcap=1e4, q_len=40),
    # Windows
    "window": Case(window=20, q_len=100),
    "window_causal": Case(window=33, causal=True, q_len=130),
    "window_of_one": Case(window=1, causal=True),
    "window_almost_all": Case(window=69),
    "window_past_the_end": Case(window=2**40, causal=True, q_len=40),
    "window_fewer_queries": Case(window=20, causal=True, q_len=37, k_len=120),
    "window_more_queries": Case(window=20, q_len=101, k_len=37),
    # Key masks
    "padded_right": Case(padding=("right", "none")),
    "padded_left": Case(padding=("left", "both")),
    "padded_holes": Case(padding=("holes", "gap")),
    "padded_to_nothing": Case(padding=("all", "but_one"), q_len=40),
    "padded_every_row_to_nothing": Case(padding=("all",), causal=True, q_len=40),
    "padded_last_block": Case(padding=("right_a_little",), causal=True, q_len=65),
    "padded_left_causal": Case(padding=("left", "both"), causal=True),
    "padded_holes_causal": Case(padding=("holes", "gap"), causal=True),
    "padded_fewer_queries": Case(padding=("left", "right"), causal=True, q_len=30, k_len=90),
    "padded_more_queries": Case(padding=("left", "right"), causal=True, q_len=90, k_len=30),
    "padded_window": Case(padding=("right", "gap"), causal=True, window=9),
    # Packed sequences
    "packed": Case(packed=(20, 1, 66, 13)),
    "packed_causal": Case(packed=(20, 1, 66, 13), causal=True),
    "packed_empty": Case(packed=(3, 0, 5), causal=True),
    "packed_empty_ends": Case(packed=(0, 0, 32, 0, 32, 0), causal=True),
    "packed_alone": Case(packed=(40,), causal=True),
    "packed_many": Case(packed=(2, 3, 3, 1) * 5, causal=True),
    "packed_window": Case(packed=(50, 7, 40), window=12),
    "packed_everything": Case(**EVERYTHING, packed=(30, 0, 41), padding=("holes",)),
    # Sinks
    "sinks": Case(sinks=SINKS, q_len=40),
    "sinks_extreme": Case(sinks=(-math.inf, 200.0, 1.0), heads=3, q_len=40),
    "sinks_with_no_key": Case(sinks=(-math.inf, 1.0), padding=("left", "all"), causal=True, q_len=40),
    # Bias
    **{
        f"bias_{''.join(axes)}": Case(batch=2, q_len=18, k_len=35, bias="".join(axes))
        for axes in itertools.product("b1", "h1", "q1", "k1")
    },
    "bias_of_two_axes": Case(q_len=40, bias="qk"),
    "bias_of_no_axes": Case(q_len=40, bias=""),
    "bias_per_query_with_sinks": Case(q_len=40, bias="1hq1", sinks=SINKS),
    "bias_causal_grouped": Case(batch=2, q_len=40, bias="1hqk", causal=True, **GROUPED),
    "bias_minus_inf": Case(bias="bhqk", bias_hides_with=-math.inf, bias_hides_rows=True),
    "bias_minus_1e9": Case(bias="bhqk", bias_hides_with=-1e9),
    "bias_as_padding_causal": Case(bias="b11k", bias_hides_with="lowest", causal=True),
    # Short queries against a cache
    "decode_backward": Case(**DECODE),
    "decode_ungrouped": Case(q_len=1, k_len=150, batch=2, backward=False),
    "decode_padded": Case(**DECODE, padding=("left", "all", "gap"), backward=False),
    "decode_window": Case(**DECODE, window=40, causal=True, backward=False),
    "decode_everything": Case(**DECODE | EVERYTHING | {"q_len": 3}, padding=("holes",), backward=False),
    "decode_two_tokens": Case(q_len=2, k_len=7, causal=True),
    "decode_five_tokens": Case(**DECODE | {"q_len": 5}, causal=True),
    "decode_sixteen_tokens": Case(q_len=16, k_len=130, heads=3, kv_heads=1, causal=True, backward=False),
    # Strides, of the output's gradient too
    **{f"layout_{name}": Case(batch=2, q_len=35, causal=True, layout=name) for name in list(LAYOUTS)[1:]},
    **{
        f"layout_{name}_everything": Case(**EVERYTHING, q_len=30, padding=("holes", "left"), layout=name)
        for name in ("features_first", "every_other", "expanded_batch")
    },
    "layout_packed": Case(packed=(20, 0, 25), causal=True, layout="every_other"),
    "layout_decode": Case(**DECODE, batch=2, layout="nan_neighbours", backward=False),
    "head_size_60_among_nan": Case(head_dim=60, q_len=65, causal=True, layout="nan_neighbours"),
}

# Long enough to span several tiles of the backends that are written in PyTorch.
MEDIUM = {
    "long_causal": Case(q_len=700, causal=True, **GROUPED),
    "long_fewer_queries": Case(q_len=300, k_len=900, causal=True),
    "long_padded": Case(q_len=520, causal=True, padding=("left", "right", "none", "all", "holes"), **GROUPED),
    "long_padded_encoder": Case(q_len=520, padding=("right", "both", "gap")),
    "long_window": Case(q_len=900, causal=True, window=128),
    "long_packed": Case(packed=(300, 0, 17, 17, 450), causal=True),
    "long_narrower_values": Case(q_len=600, causal=True, value_dim=16),
    "long_everything": Case(**EVERYTHING | {"window": 300, "heads": 8}, q_len=400, padding=("left_a_little", "holes")),
}

# For a GPU, in bfloat16.
MODEL = {"heads": 8, "kv_heads": 2, "causal": True}
LARGE = {
    **{f"large_d{size}": Case(**MODEL, batch=2, q_len=1111, head_dim=size) for size in (64, 96, 128, 256)},
    "large_encoder": Case(batch=2, heads=4, q_len=1500, head_dim=64, layout="heads_first"),
    "large_fewer_queries": Case(**MODEL, q_len=700, k_len=2048, head_dim=128),
    "large_padded": Case(**MODEL, q_len=1024, head_dim=64, padding=("left", "right", "holes", "all")),
    "large_packed": Case(**MODEL, packed=(700, 0, 1, 129, 1024, 146), head_dim=128),
    "large_window_sinks": Case(**MODEL | {"heads": 16}, q_len=2000, head_dim=64, window=128, sinks=SINKS),
    "large_window_softcap": Case(**MODEL, q_len=1300, head_dim=256, window=512, softcap=5.0),
    "large_bias": Case(heads=8, q_len=1000, head_dim=64, bias="1hqk", padding=("right", "none")),
    "large_narrower_values": Case(**MODEL, q_len=1000, head_dim=192, value_dim=128),
    "large_decode": Case(**MODEL, q_len=1, k_len=32768, head_dim=128, backward=False),
    "large_decode_padded": Case(**MODEL, q_len=4, k_len=5000, head_dim=64, padding=("left", "gap"), backward=False),
}
