"""Follows a buffer from an expression through views, local names, calls and returns, looking for a write."""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .source import ModelCode, Scope, is_library, parent_of

_METADATA = frozenset(
    {"device", "dim", "dtype", "element_size", "is_contiguous", "is_cuda", "is_meta", "ndim", "numel", "shape", "size"}
)
_TO_PYTHON = frozenset({"item", "tolist"})
_INSPECTING_BUILTINS = (bool, float, hasattr, int, isinstance, len, print, range, repr, str)
_PASSING_BUILTINS = (dict, enumerate, list, max, min, reversed, sum, tuple, zip)
# These update the running statistics that they are given, though neither name nor schema says so.
_UPDATING = ("batch_norm", "instance_norm", "fused_moving_avg")
# These can return their input, though their schema says that they do not.
_MAY_RETURN_INPUT = ("atleast_", "broadcast_", "dropout", "einsum", "meshgrid", "sum_to_size", "to_dense", "type_as")
_MAX_DEPTH = 8


class NotConstant(Exception):
    """The buffer is written, or goes where it cannot be followed."""


class Lost(NotConstant):
    """The buffer goes where it cannot be followed."""


class Flow:
    """What is done with one buffer."""

    def __init__(self, code: ModelCode) -> None:
        self.may_be_saved = False  # by autograd, for the backward pass
        self._code = code
        self._followed: set[tuple] = set()

    def follow(self, scope: Scope, node: ast.AST, calls: tuple[tuple[Scope, ast.Call], ...] = ()) -> None:
        """`node` is the buffer, a view of it or a container of it; `calls` led into `scope` with it."""
        key = (scope, node, calls)
        if key in self._followed:
            return
        self._followed.add(key)
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            raise _written(scope, node)
        parent = parent_of(node)
        match parent:
            case ast.Attribute(attr=attribute):
                self._attribute(scope, parent, attribute, calls)
            case ast.Subscript(value=value) if value is node:
                self.follow(scope, parent, calls)
            case ast.BinOp(op=op) | ast.AugAssign(op=op):
                self.may_be_saved |= not isinstance(op, ast.Add | ast.Sub)
            case ast.Subscript():
                self.may_be_saved = True
            case ast.IfExp(test=test) if test is node:
                pass
            case ast.Tuple(elts=elements) if isinstance(statement := parent_of(parent), ast.Return):
                self._returned(scope, statement, calls, [element is node for element in elements])
            case ast.Tuple() | ast.List() | ast.Dict() | ast.Starred() | ast.BoolOp() | ast.IfExp():
                self.follow(scope, parent, calls)
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                self.follow(scope, parent, calls)
            case ast.Assign(targets=targets):
                for target in targets:
                    self._bind(scope, target, calls)
            case ast.AnnAssign(target=target) | ast.For(target=target) | ast.comprehension(target=target):
                self._bind(scope, target, calls)
            case ast.Call():
                self._argument(scope, parent, node, calls)
            case ast.keyword():
                self._argument(scope, parent_of(parent), parent, calls)
            case ast.Return():
                self._returned(scope, parent, calls)
            case ast.Compare() | ast.UnaryOp() | ast.Slice() | ast.FormattedValue() | ast.Expr():
                pass
            case ast.If() | ast.While() | ast.Assert():
                pass
            case _:
                raise _lost(scope, node)

    def _attribute(self, scope: Scope, node: ast.Attribute, attribute: str, calls: tuple) -> None:
        if is_in_place(attribute) or not isinstance(node.ctx, ast.Load):
            raise _written(scope, node)
        if attribute in _METADATA | _TO_PYTHON or attribute.startswith("new_"):
            return
        call = parent_of(node)
        if not hasattr(Tensor, attribute) or attribute in ("numpy", "data_ptr", "untyped_storage"):
            raise _lost(scope, node)
        if not (isinstance(call, ast.Call) and call.func is node):
            self.follow(scope, node, calls)
        elif _returns_new_tensor(attribute):
            self.may_be_saved = True
        else:
            self.follow(scope, call, calls)

    def _bind(self, scope: Scope, target: ast.AST, calls: tuple) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self._bind(scope, element, calls)
        elif isinstance(target, ast.Name):
            self._follow_name(scope, target.id, calls)
        else:
            raise _lost(scope, target)

    def _follow_name(self, scope: Scope, name: str, calls: tuple) -> None:
        for node in scope.names(name):
            if isinstance(node.ctx, ast.Load) or isinstance(parent_of(node), ast.AugAssign):
                self.follow(scope, node, calls)

    def _argument(self, scope: Scope, call: Any, argument: ast.AST, calls: tuple) -> None:
        callee = scope.resolve(call.func)
        if isinstance(callee, nn.Module):
            callee = MethodType(type(callee).forward, callee)
        name = call.func.attr if isinstance(call.func, ast.Attribute) else getattr(callee, "__name__", "")
        if any(callee is builtin for builtin in _INSPECTING_BUILTINS):
            return
        if any(callee is builtin for builtin in _PASSING_BUILTINS):
            self.follow(scope, call, calls)
        elif isinstance(callee, MethodType) or (isinstance(callee, FunctionType) and not is_library(callee)):
            self._enter(scope, call, argument, callee, calls)
        elif callee is None and hasattr(Tensor, name):
            self._torch_call(scope, call, argument, name, calls, is_method=True)
        elif _is_torch_function(callee, name):
            self._torch_call(scope, call, argument, name, calls, is_method=False)
        else:
            raise _lost(scope, call)

    def _torch_call(self, scope: Scope, call: Any, argument: ast.AST, name: str, calls: tuple, is_method: bool) -> None:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        is_first = not is_method and (not call.args or call.args[0] is argument)
        if isinstance(function := scope.resolve(call.func), FunctionType):
            keywords.update(zip(inspect.signature(function).parameters, call.args, strict=False))
        asks_in_place = "inplace" in keywords and ast.unparse(keywords["inplace"]) != "False"
        renormalises = "max_norm" in keywords and not is_first
        if (
            getattr(argument, "arg", None) == "out"
            or (is_first and (is_in_place(name) or asks_in_place))
            or renormalises
            or any(part in name for part in _UPDATING)
        ):
            raise _written(scope, call)
        self.may_be_saved = True
        if not is_method and not _returns_new_tensor(name):
            self.follow(scope, call, calls)

    def _enter(self, scope: Scope, call: ast.Call, argument: ast.AST, callee: Any, calls: tuple) -> None:
        is_method = isinstance(callee, MethodType)
        function = inspect.unwrap(callee.__func__ if is_method else callee)
        has_module = is_method and isinstance(callee.__self__, nn.Module)
        if not isinstance(function, FunctionType) or len(calls) >= _MAX_DEPTH:
            raise _lost(scope, call)
        inner = Scope(function, callee.__self__ if has_module else scope.module, has_module)
        parameter = _parameter(function, call, argument, is_method)
        if inner.tree is None or parameter is None:
            raise _lost(scope, call)
        self._follow_name(inner, parameter, (*calls, (scope, call)))

    def _returned(self, scope: Scope, node: ast.Return, calls: tuple, positions: list[bool] | None = None) -> None:
        """`positions` says which member of a returned tuple is the buffer."""
        enclosing: ast.AST = node
        while not isinstance(enclosing, ast.FunctionDef | ast.AsyncFunctionDef):
            enclosing = parent_of(enclosing)
        if enclosing is not scope.tree:
            raise _lost(scope, node)
        callers = calls[-1:] or list(self._callers(scope))
        if not callers:
            raise _lost(scope, node)
        for caller, call in callers:
            targets = _unpacked_into(call)
            if positions and len(targets) == len(positions) and not _has_star(node.value):
                self._bind(caller, targets[positions.index(True)], calls[:-1])
            else:
                self.follow(caller, call, calls[:-1])

    def _callers(self, callee: Scope) -> Iterator[tuple[Scope, ast.Call]]:
        is_forward = callee.name == "forward"
        for scope in self._code.scopes(callee.name, *self._code.attribute_names(callee.module) * is_forward):
            for node in ast.walk(scope.tree) if scope.tree else ():
                if not isinstance(node, ast.Call):
                    continue
                target = scope.resolve(node.func)
                by_name = getattr(node.func, "attr", getattr(node.func, "id", None)) == callee.name
                function = inspect.unwrap(getattr(target, "__func__", target)) if callable(target) else None
                is_callee = function is callee.function and getattr(target, "__self__", callee.module) is callee.module
                if (is_forward and target is callee.module) or is_callee or (by_name and target is None):
                    yield scope, node


def is_in_place(name: str) -> bool:
    return name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _unpacked_into(call: ast.Call) -> list[ast.expr]:
    match parent_of(call):
        case ast.Assign(targets=[ast.Tuple(elts=targets) as target]) if not _has_star(target):
            return targets
    return []


def _has_star(node: Any) -> bool:
    return any(isinstance(element, ast.Starred) for element in node.elts)


def _parameter(function: FunctionType, call: ast.Call, argument: ast.AST, is_method: bool) -> str | None:
    code = function.__code__
    if isinstance(argument, ast.keyword):
        return argument.arg if argument.arg in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] else None
    index = next((i for i, arg in enumerate(call.args) if arg is argument), None)
    if index is None or any(isinstance(arg, ast.Starred) for arg in call.args[: index + 1]):
        return None
    return code.co_varnames[index + is_method] if index + is_method < code.co_argcount else None


def _is_torch_function(callee: object, name: str) -> bool:
    namespaces = (torch, nn.functional, nn.init, torch.linalg, torch.fft, torch.special)
    return callee is not None and any(vars(namespace).get(name) is callee for namespace in namespaces)


@functools.cache
def _returns_new_tensor(name: str) -> bool:
    """From the operator's schema. A name with no operator, such as `float`, may return its input."""
    packet = getattr(torch.ops.aten, name, None)
    if packet is None or any(part in name for part in _MAY_RETURN_INPUT):
        return False
    schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
    return not any(result.alias_info for schema in schemas if not schema.is_mutable for result in schema.returns)


def _written(scope: Scope, node: ast.AST) -> NotConstant:
    return NotConstant(f"it may be written at {scope.where(node)}")


def _lost(scope: Scope, node: ast.AST) -> NotConstant:
    return Lost(f"cannot tell what becomes of it after {scope.where(node)}")
