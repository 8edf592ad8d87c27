"""Finds the places where code names a buffer."""

import ast
import dis
import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType

from torch import nn

from .flow import NotConstant, is_in_place
from .source import ModelCode, Scope, Site, parent_of, tree_of, words_of

_BY_STRING = ("getattr", "setattr", "delattr", "register_buffer", "get_buffer")
_WHOLESALE = ("buffers", "named_buffers", "state_dict", "load_state_dict", "_buffers")
# Ways to write to an argument that have no trailing underscore.
_WRITING_WORDS = frozenset({"all_reduce", "broadcast", "inplace", "irecv", "out", "recv", "reduce"})
_ANYTHING = ".*"
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def mentions(code: ModelCode, owner: nn.Module, name: str) -> Iterator[Site]:
    """Every expression that may be the buffer `name` of `owner`."""
    for scope in code.scopes(name, *_BY_STRING):
        if scope.tree is None:
            if name in words_of(scope.function.__code__) and owner in scope.module.modules():
                yield Site(scope, None)
            continue
        for node, receiver, pattern in _accesses(scope.tree):
            if pattern != name and not (_ANYTHING in pattern and re.fullmatch(pattern, name)):
                continue
            target = scope.resolve(receiver)
            # A computed name on an unknown object counts only where the result is written on the spot.
            is_telling = pattern != _ANYTHING or (
                isinstance(node, ast.Call) and _is_written(node) and owner in scope.module.modules()
            )
            if target is owner or (target is None and is_telling):
                yield Site(scope, node, is_computed=pattern == _ANYTHING)


def assigns(node: ast.AST) -> bool:
    """Whether a mention is a call that replaces the buffer."""
    return isinstance(node, ast.Call) and _called_name(node) in ("setattr", "delattr", "register_buffer")


def wholesale_writers(code: ModelCode) -> Iterator[Scope]:
    """Functions that walk over buffers and write something, as a moving average of a teacher model does."""
    for scope in code.scopes(*_WHOLESALE):
        words = words_of(scope.function.__code__)
        writes = "load_state_dict" in words or any(map(_writes, words - {"requires_grad_"}))
        if not code.is_set_up(scope) and (writes or scope.tree is None or any(map(_is_store, ast.walk(scope.tree)))):
            yield scope


def check_without_source(scope: Scope) -> None:
    """Accept a `forward` typed at a prompt if its bytecode writes nothing and calls no Python helper."""
    function = scope.function
    words = words_of(function.__code__)
    writes = any(_writes(word) or word in _BY_STRING or "_norm" in word for word in words)
    helpers = [function.__globals__.get(word) or vars(type(scope.module)).get(word) for word in words]
    if (
        scope.name != "forward"
        or writes
        or any(isinstance(helper, FunctionType) for helper in helpers)
        or _stores(function.__code__)
    ):
        raise NotConstant(f"the source of {function.__qualname__} cannot be read")


def written_by_callers() -> dict[str, str]:
    """Attributes that a loop in the calling code writes to, each with its line: a training loop's state."""
    found: dict[str, str] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        # Loops above the current line are done with, except in a script, whose functions are still to be called.
        is_script = frame.f_globals.get("__name__") == "__main__"
        is_installed = frame.f_code.co_filename.startswith(_INSTALLED)
        is_ours = str(frame.f_globals.get("__name__")).startswith("optimum.attune.")
        tree = None if is_installed or is_ours else tree_of(frame.f_code, frame.f_globals)
        for loop in ast.walk(tree) if tree else ():
            if isinstance(loop, ast.For | ast.While) and (is_script or (loop.end_lineno or 0) >= frame.f_lineno):
                for node in ast.walk(loop):
                    if isinstance(node, ast.Attribute) and _is_written(node) and ast.unparse(node.value) != "self":
                        found.setdefault(node.attr, f"{os.path.basename(frame.f_code.co_filename)}:{node.lineno}")
        frame = frame.f_back
    return found


@functools.lru_cache(maxsize=1024)
def _accesses(tree: ast.AST) -> list[tuple[ast.AST, ast.AST, str]]:
    """Each attribute access in a function: the expression, the object asked, and a pattern for the name."""
    found: list[tuple[ast.AST, ast.AST, str]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            found.append((node, node.value, node.attr))
        elif isinstance(node, ast.Subscript) and getattr(node.value, "attr", None) in ("_buffers", "__dict__"):
            found.append((node, node.value.value, _pattern(node.slice)))  # type: ignore[attr-defined]
        elif isinstance(node, ast.Call) and _called_name(node) in _BY_STRING:
            receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            arguments = [*receiver, *node.args, *(keyword.value for keyword in node.keywords)]
            if len(arguments) >= 2:
                found.append((node, arguments[0], _pattern(arguments[1])))
    return found


def _pattern(node: ast.AST) -> str:
    if isinstance(node, ast.Constant):
        return re.escape(str(node.value).rpartition(".")[2])
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_pattern, node.values))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _pattern(node.left) + _pattern(node.right)
    return _ANYTHING


def _called_name(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", getattr(call.func, "id", None))


def _writes(word: str) -> bool:
    return is_in_place(word) or word in _WRITING_WORDS


def _is_store(node: ast.AST) -> bool:
    is_member = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
    return is_member or isinstance(node, ast.AugAssign)


def _is_written(node: ast.AST) -> bool:
    parent = parent_of(node)
    if _is_store(node) or (isinstance(parent, ast.Attribute) and is_in_place(parent.attr)):
        return True
    is_view = getattr(parent, "attr", None) == "data" or (isinstance(parent, ast.Subscript) and parent.value is node)
    return is_view and _is_written(parent)


def _stores(code: CodeType) -> bool:
    return any(
        instruction.opname.startswith(("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "INPLACE_", "DELETE_ATTR"))
        or (instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("="))
        for instruction in dis.get_instructions(code)
    ) or any(_stores(inner) for inner in code.co_consts if isinstance(inner, CodeType))
