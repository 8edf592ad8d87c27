"""Runs a training layer in two halves around its attention, if it has only plain parts and nothing watches them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...ops._fusing import halves_backend
from ..attention.forward import attention_forward
from .known import NORMS, Kind, activation_of, attention_extras, has_hooks, is_bare, kind_of, linear_is_stock
from .rewiring import has_known_rotary

# The norms before the attention and the MLP, then those after each.
_NORM_NAMES: dict[Kind | None, tuple[str, ...]] = {
    Kind.LAYER: ("input_layernorm", "post_attention_layernorm"),
    Kind.SANDWICH_LAYER: (
        "input_layernorm",
        "pre_feedforward_layernorm",
        "post_attention_layernorm",
        "post_feedforward_layernorm",
    ),
}
_NEITHER = [None, None]


def in_halves(
    layer: Any, kind: Kind | None, x: Tensor, kwargs: dict[str, Any], request: str | None, ours: Mapping[Any, Any]
) -> Tensor | None:
    """The layer's output, or None if it has to run part by part. `ours` holds each kind of part's fused method."""
    if kind not in _NORM_NAMES or x.ndim != 3 or not x.numel():
        return None
    parts = layer._modules
    attention, mlp = parts["self_attn"], parts["mlp"]
    if _fused_kind(attention, ours) is not Kind.ATTENTION or _fused_kind(mlp, ours) is not Kind.MLP:
        return None
    inside = attention._modules | mlp._modules
    extras, activation = attention_extras(type(attention).forward), activation_of(inside.get("act_fn"))
    if extras is None or activation is None or not is_bare(inside["act_fn"]):
        return None
    projections = [
        inside[name] for name in ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
    ]
    if not linear_is_stock() or not all(map(_is_plain_linear, projections)):
        return None
    weights, biases = ([it._parameters[name] for it in projections] for name in ("weight", "bias"))
    if [it is None for it in biases] not in ([True] * 7, [False] * 3 + [True] * 4):
        return None
    # The kernels would read past a tensor where torch would raise or broadcast.
    if weights[4].shape != weights[5].shape or weights[3].shape[0] != x.shape[2]:
        return None

    norms = [parts[name] for name in _NORM_NAMES[kind]]
    head_norms = [inside["q_norm"], inside["k_norm"]] if "q_norm" in extras else []
    norm, dim = _shared_setting(norms + head_norms, ours), attention.head_dim
    tables = kwargs["position_embeddings"]
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    if norm is None or not _are_tables(tables, x, dim) or not _attends_plainly(attention, cache):
        return None
    scales, head_scales = ([it._parameters["weight"] for it in group] for group in (norms, head_norms))
    if any(it.shape != x.shape[2:] for it in scales) or any(it.shape != (dim,) for it in head_scales):
        return None
    if (backend := halves_backend(request, x, tables, weights + biases + scales + head_scales)) is None:
        return None

    q, k, v, x = backend.open_layer(norm, x, *tables, scales[0], *weights[:3], *biases[:3], *(head_scales or _NEITHER))
    if cache is not None:
        k, v = cache.update(k, v, attention.layer_idx)
    options = {"scaling": attention.scaling, "dropout": attention.attention_dropout if attention.training else 0.0}
    if "attn_logit_softcapping" in extras:
        options["softcap"] = attention.attn_logit_softcapping
    attended = attention_forward(attention, q, k, v, **options, **kwargs)[0]
    return backend.close_layer(norm, activation, attended, x, scales[1], *weights[3:], *(scales[2:] or _NEITHER))


def _fused_kind(part: nn.Module, ours: Mapping[Any, Any]) -> Kind | None:
    """A part's kind, if calling it would run our method and nothing else."""
    kind = kind_of(type(part).forward)
    is_ours = kind in ours and getattr(vars(part).get("forward"), "func", None) is ours[kind]
    return kind if is_ours and not has_hooks(part) and part._compiled_call_impl is None else None


def _is_plain_linear(part: nn.Module) -> bool:
    """Hooks on all modules are not looked for again: they have ruled out the attention."""
    if type(part) is not nn.Linear or "forward" in vars(part) or len(part._parameters) != 2:
        return False
    return not (part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks)


def _shared_setting(norms: list[Any], ours: Mapping[Any, Any]) -> tuple[float, bool] | None:
    """The norms' eps, and whether they scale by 1 + weight, if all agree."""
    settings = set()
    for norm in norms:
        if (kind := _fused_kind(norm, ours)) not in NORMS or "weight" not in norm._parameters:
            return None
        settings.add((norm.variance_epsilon, False) if kind is Kind.NORM else (norm.eps, True))
    return settings.pop() if len(settings) == 1 else None


def _are_tables(tables: Any, x: Tensor, dim: int) -> bool:
    if type(tables) is not tuple or len(tables) != 2 or dim % 2:
        return False
    batch, tokens, _ = x.shape
    return tables[0].shape == tables[1].shape and tables[0].shape in ((1, tokens, dim), (batch, tokens, dim))


def _attends_plainly(attention: Any, cache: Any) -> bool:
    """Other caches and attention functions may need arguments that the halves do not pass."""
    if cache is not None and not (type(cache) is DynamicCache or type(cache).__module__.startswith("optimum.attune.")):
        return False
    function = ALL_ATTENTION_FUNCTIONS.get(attention.config._attn_implementation)
    return function is attention_forward and has_known_rotary(type(attention).forward)
