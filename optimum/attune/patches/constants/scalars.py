"""When a constant scalar may be a Python float: only where every result keeps its bits."""

import ast
import functools
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from .source import Site, parent_of

if TYPE_CHECKING:
    from .table import BufferTable

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_OPERATORS = {ast.Mult: "mul", ast.Div: "truediv", ast.Add: "add", ast.Sub: "sub"}
_PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "mm", "linear", "softmax"})
_REARRANGEMENTS = frozenset(
    {"chunk", "contiguous", "flatten", "float", "masked_fill", "permute", "reshape", "split", "transpose", "view"}
)
_LAYERS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.modules.conv._ConvNd)


class Arithmetic(NamedTuple):
    """One expression in which the scalar meets a floating-point tensor that has dimensions."""

    operator: str
    scalar_first: bool
    same_dtype: bool  # the scalar is first cast to that tensor's dtype


class ScalarUse(NamedTuple):
    arithmetic: frozenset[Arithmetic]
    cast: bool  # always read through `.to(dtype)` or `.type(dtype)`, or else never


class CastFloat(float):
    """A float for code that casts its scalar before use: `.to(dtype)` rounds as the tensor would."""

    rounded: dict[torch.dtype, float]
    _table: "BufferTable"
    _name: str

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], torch.dtype) and args[0] in self.rounded:
            return self.rounded[args[0]]
        return self._tensor().to(*args, **kwargs)

    def type(self, dtype: Any = None) -> Any:
        return self.rounded[dtype] if dtype in self.rounded else self._tensor().type(dtype)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(self._tensor(), attribute)

    def _tensor(self) -> Tensor:
        # Whoever wants the tensor may write to it, as weight initialisers do.
        self._table.drop_float(self._name)
        return self._table[self._name]


def is_readable(tensor: Tensor) -> bool:
    """Whether this is a plain floating-point scalar whose value can be read now."""
    return (
        type(tensor) is Tensor
        and tensor.dim() == 0
        and tensor.dtype in _DTYPES
        and not (tensor.is_meta or tensor.requires_grad or torch.compiler.is_compiling())
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and not torch.jit.is_tracing()
    )


def as_float(tensor: Tensor, use: ScalarUse, table: "BufferTable", name: str) -> float | None:
    """The float that can replace `tensor` on its present device, if there is one."""
    value = tensor.item()
    if not _same_bits(value, tensor.dtype, tensor.device, use):
        return None
    if not use.cast:
        return value
    result = CastFloat(value)
    result.rounded = {dtype: tensor.cpu().to(dtype).item() for dtype in _DTYPES}
    result._table, result._name = table, name
    return result


@functools.lru_cache(maxsize=1024)
def _same_bits(value: float, dtype: torch.dtype, device: torch.device, use: ScalarUse) -> bool:
    """Try it. Devices differ: some divide by a float through its reciprocal, or round a tensor operand first."""
    samples = torch.randn(4096, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))
    scalar = torch.tensor(value, dtype=dtype, device=device)
    for other_dtype in _DTYPES:
        try:
            other = samples.to(other_dtype).to(device)
        except TypeError:  # the device has no such dtype
            continue
        for name, scalar_first, same_dtype in use.arithmetic:
            casts = (other_dtype,) if same_dtype else _DTYPES if use.cast else (dtype,)
            for operand in (scalar.to(cast) for cast in casts):
                stock, ours = (
                    getattr(operator, name)(*((s, other) if scalar_first else (other, s)))
                    for s in (operand, operand.item())
                )
                if stock.dtype != ours.dtype or not torch.equal(stock, ours):
                    return False
    return True


def scalar_use(sites: list[Site]) -> ScalarUse | None:
    """How these mentions use the scalar, or None if any of them needs a tensor."""
    arithmetic, casts = set(), set()
    for site in sites:
        node = site.node
        dtype: Any = None
        method = parent_of(node)
        if isinstance(method, ast.Attribute) and method.attr in ("to", "type"):
            node = parent_of(method)
            if not isinstance(node, ast.Call) or len(node.args) != 1 or node.keywords:
                return None
            dtype = node.args[0]
            if not (isinstance(dtype, ast.Attribute) and dtype.attr == "dtype"):
                return None
        expression = parent_of(node)
        if isinstance(expression, ast.BinOp):
            first = expression.left is node
            other = expression.right if first else expression.left
        elif isinstance(expression, ast.AugAssign):
            first, other = False, expression.target
        else:
            return None
        if type(expression.op) not in _OPERATORS or not _is_activation(other, site):
            return None
        same_dtype = dtype is not None and _has_dtype_of(other, dtype.value, site)
        arithmetic.add(Arithmetic(_OPERATORS[type(expression.op)], first, same_dtype))
        casts.add(dtype is not None)
    return ScalarUse(frozenset(arithmetic), casts.pop()) if len(casts) == 1 else None


def _is_lookup(node: ast.AST, site: Site) -> bool:
    is_inherited = isinstance(node, ast.Call) and ast.unparse(node.func) == "super().forward"
    return is_inherited and type(site.scope.module).__bases__ == (nn.Embedding,)


def _has_dtype_of(node: ast.AST, source: ast.AST, site: Site) -> bool:
    if isinstance(node, ast.Name):
        return ast.unparse(source) == node.id
    return _is_lookup(node, site) and ast.unparse(source) == "self.weight"


def _is_activation(node: ast.AST, site: Site) -> bool:
    """Whether this is surely a floating-point tensor with dimensions; other operands promote a float differently."""
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.MatMult) or _is_activation(node.left, site) or _is_activation(node.right, site)
    if isinstance(node, ast.Call):
        if isinstance(site.scope.resolve(node.func), _LAYERS) or _is_lookup(node, site):
            return True
        if not isinstance(node.func, ast.Attribute):
            return False
        if node.func.attr == "einsum" and node.args and isinstance(node.args[0], ast.Constant):
            return bool(str(node.args[0].value).partition("->")[2].strip())
        return node.func.attr in _PRODUCTS or (
            node.func.attr in _REARRANGEMENTS and _is_activation(node.func.value, site)
        )
    if isinstance(node, ast.Name):
        values = _values_assigned_before(node, site)
        return bool(values) and all(value is not None and _is_activation(value, site) for value in values)
    return False


def _values_assigned_before(name: ast.Name, site: Site) -> list[ast.AST | None]:
    values: list[ast.AST | None] = []
    for other in site.scope.names(name.id):
        if not isinstance(other.ctx, ast.Store) or other.lineno >= name.lineno:
            continue
        target = parent_of(other) if isinstance(parent_of(other), ast.Tuple) else other
        statement = parent_of(target)
        if isinstance(statement, ast.AugAssign):
            continue
        if not isinstance(statement, ast.Assign):
            values.append(None)
        elif (statement.end_lineno or 0) < name.lineno:
            value = statement.value
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
                value = value.elts[target.elts.index(other)]
            values.append(value)
    return values
