"""The code that can reach a model's buffers, as syntax trees. Nothing here runs any of it."""

import ast
import builtins
import functools
import inspect
import linecache
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

# Code that handles buffers in general and changes the value of none in particular.
_PLUMBING = (
    "accelerate.",
    "builtins.",
    "optimum.attune.patches.",
    "peft.",
    "torch._dynamo.",
    "torch.distributed.",
    "torch.nn.modules.container.",
    "torch.nn.modules.module.",
    "torch.nn.parallel.",
    "transformers.generation.",
    "transformers.integrations.peft.",
    "transformers.modeling_utils.",
    "transformers.utils.",
)
# Helpers are followed into neither: what they do with an argument is known from its signature.
_LIBRARIES = ("torch.", *(f"{name}." for name in sys.stdlib_module_names if name != "__main__"))
_NO_HELPER_OBJECTS = (*_LIBRARIES, *_PLUMBING, "transformers.")
_SET_UP = frozenset(
    {
        "__init__",
        "__setstate__",
        "_init_weights",
        "_load_from_state_dict",
        "init_weights",
        "post_init",
        "reset_parameters",
    }
)
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_trees: weakref.WeakKeyDictionary[FunctionType, ast.AST | None] = weakref.WeakKeyDictionary()


def parent_of(node: ast.AST) -> ast.AST:
    return node.parent  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> tuple[ast.Module, dict[tuple[int, str], Definition]] | None:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    definitions: dict[tuple[int, str], Definition] = {}
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            child.parent = node  # type: ignore[attr-defined]
        if isinstance(node, ast.Lambda):
            definitions.setdefault((node.lineno, "<lambda>"), node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            definitions[min(n.lineno for n in (node, *node.decorator_list)), node.name] = node
    return tree, definitions


def tree_of(code: CodeType, namespace: dict[str, Any]) -> ast.AST | None:
    """The syntax tree of a function or of a whole file, if its source can be found."""
    source = "".join(linecache.getlines(code.co_filename, namespace))
    parsed = _parse(source) if source else None
    if parsed is None:
        return None
    return parsed[0] if code.co_name == "<module>" else parsed[1].get((code.co_firstlineno, code.co_name))


@functools.lru_cache(maxsize=8192)
def words_of(code: CodeType) -> frozenset[str]:
    """Every attribute, global and string in a function: enough to tell, unparsed, that it is of no interest."""
    words = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            words |= words_of(constant)
        elif isinstance(constant, str | tuple):
            words.update(c for c in (constant if isinstance(constant, tuple) else (constant,)) if isinstance(c, str))
    return frozenset(words)


@dataclass(frozen=True)
class Scope:
    """One function, and the module that it belongs to."""

    function: FunctionType
    module: nn.Module
    is_method: bool  # its first argument is `module`

    @property
    def name(self) -> str:
        return self.function.__code__.co_name

    @property
    def tree(self) -> Any:
        if self.function not in _trees:
            _trees[self.function] = tree_of(self.function.__code__, self.function.__globals__)
        return _trees[self.function]

    def where(self, node: ast.AST | None = None) -> str:
        code = self.function.__code__
        return f"{os.path.basename(code.co_filename)}:{getattr(node, 'lineno', code.co_firstlineno)}"

    def names(self, name: str) -> list[ast.Name]:
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.Name) and node.id == name]

    def resolve(self, node: ast.AST) -> Any:
        """The object that a dotted name stands for, or None where that is known only at run time."""
        code = self.function.__code__
        if isinstance(node, ast.Name):
            if self.is_method and code.co_argcount and node.id == code.co_varnames[0]:
                return self.module
            if node.id in code.co_varnames + code.co_cellvars:
                return None
            if node.id in code.co_freevars:
                return _closure(self.function).get(node.id)
            return self.function.__globals__.get(node.id, vars(builtins).get(node.id))
        if not isinstance(node, ast.Attribute):
            return None
        if ast.unparse(node.value).startswith("super(") and (cls := _closure(self.function).get("__class__")):
            return getattr(super(cls, self.module), node.attr, None) if isinstance(self.module, cls) else None
        base = self.resolve(node.value)
        if isinstance(base, ModuleType):
            return vars(base).get(node.attr)
        if isinstance(base, nn.Module) and node.attr in base._modules:
            return base._modules[node.attr]
        found = None if base is None else inspect.getattr_static(base, node.attr, None)
        if isinstance(found, FunctionType) and isinstance(base, nn.Module) and node.attr not in vars(base):
            return MethodType(found, base)
        return found.__func__ if isinstance(found, staticmethod) else None if isinstance(found, property) else found


class Site(NamedTuple):
    scope: Scope
    node: Any  # None in a function without source
    is_computed: bool = False  # the attribute's name is known only at run time


class ModelCode:
    """The methods, decorators, hooks and helper functions of every module in a model."""

    def __init__(self, model: nn.Module) -> None:
        self._modules_by_function: dict[tuple[FunctionType, bool], list[nn.Module]] = {}
        self._set_up: set[FunctionType] = set()
        self._attribute_names: dict[nn.Module | None, list[str]] = {}
        by_class: dict[type, list[tuple[FunctionType, bool]]] = {}
        for module in model.modules():
            for name, child in module._modules.items():
                self._attribute_names.setdefault(child, []).append(name)
            if type(module) not in by_class:
                by_class[type(module)] = self._read_class(type(module))
            for key in {*by_class[type(module)], *_instance_functions(module, by_class[type(module)])}:
                self._modules_by_function.setdefault(key, []).append(module)
        self._functions = sorted(
            self._modules_by_function, key=lambda key: (key[0].__code__.co_filename, key[0].__code__.co_firstlineno)
        )
        self._find_set_up_helpers()

    def scopes(self, *words: str) -> Iterator[Scope]:
        """Each function that holds one of `words`, once for each module that has it."""
        for function, is_method in self._functions:
            if not words_of(function.__code__).isdisjoint(words):
                yield from (Scope(function, m, is_method) for m in self._modules_by_function[function, is_method])

    def attribute_names(self, module: nn.Module) -> list[str]:
        """What the parents of `module` call it."""
        return self._attribute_names.get(module, [])

    def is_set_up(self, scope: Scope) -> bool:
        """Whether the function only builds, initialises or loads the model."""
        return scope.name in _SET_UP or scope.function in self._set_up

    def _read_class(self, cls: type) -> list[tuple[FunctionType, bool]]:
        found: dict[FunctionType, bool] = {}
        plumbing = {mixin for base in cls.__mro__ if _is_from(base, _PLUMBING) for mixin in base.__mro__}
        for base in cls.__mro__:
            if base not in plumbing:
                for member in vars(base).values():
                    _collect(member, not isinstance(member, staticmethod | classmethod), found)
        return list(found.items())

    def _find_set_up_helpers(self) -> None:
        """A private method or a plain helper that only set-up code names is set-up code too."""
        running = {function for function, _ in self._functions if function.__code__.co_name not in _SET_UP}
        set_up = {function for function, _ in self._functions} - running
        private = {f for f, is_method in self._functions if f.__name__.startswith("_") or not is_method}
        while set_up:
            self._set_up |= set_up
            running -= set_up
            named_only_there = {word for f in set_up for word in words_of(f.__code__)}
            named_only_there.difference_update(*(words_of(f.__code__) for f in running))
            set_up = {f for f in running & private if f.__name__ in named_only_there}


def is_library(value: object) -> bool:
    return _is_from(value, _LIBRARIES)


def _is_from(value: object, prefixes: tuple[str, ...]) -> bool:
    return f"{getattr(value, '__module__', None)}.".startswith(prefixes)


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not filled yet
            continue
    return values


def _collect(value: object, is_method: bool, found: dict[FunctionType, bool]) -> None:
    """Add the functions behind `value`: itself, what it wraps, and the helpers it names."""
    if isinstance(value, staticmethod | classmethod | MethodType):
        _collect(value.__func__, is_method, found)
    elif isinstance(value, functools.partial | functools.cached_property):
        _collect(value.func, is_method, found)
    elif isinstance(value, property):
        for accessor in (value.fget, value.fset):
            _collect(accessor, is_method, found)
    elif isinstance(value, FunctionType) and value not in found:
        is_plumbing = f"{value.__globals__.get('__name__')}.".startswith(_PLUMBING)
        if not is_plumbing:
            found[value] = is_method
        for inner in (getattr(value, "__wrapped__", None), *_closure(value).values()):
            if isinstance(inner, FunctionType):
                _collect(inner, is_method and inner.__code__.co_varnames[:1] in (("self",), ("args",)), found)
        for word in () if is_plumbing else words_of(value.__code__):
            helper = value.__globals__.get(word)
            if isinstance(helper, FunctionType) and not is_library(helper):
                _collect(helper, False, found)
            elif _is_helper_object(helper):
                _collect_members(helper, words_of(value.__code__), found)


def _is_helper_object(value: object) -> bool:
    """Whether this is a class, an object or a Python module of the user's, whose functions may be handed a layer."""
    if isinstance(value, ModuleType):
        return not f"{value.__name__}.".startswith(_NO_HELPER_OBJECTS)
    cls = value if isinstance(value, type) else type(value)
    return not _is_from(cls, _NO_HELPER_OBJECTS) and not issubclass(cls, nn.Module)


def _collect_members(holder: object, words: Iterable[str], found: dict[FunctionType, bool]) -> None:
    """Add the functions of `holder` that `words` name, and those that they name in turn."""
    for word in (*words, "__call__"):
        member = inspect.getattr_static(holder, word, None)
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if isinstance(function, FunctionType) and function not in found and not _is_from(function, _NO_HELPER_OBJECTS):
            _collect(function, False, found)
            found.setdefault(function, False)
            _collect_members(holder, words_of(function.__code__), found)


def _instance_functions(module: nn.Module, methods: list[tuple[FunctionType, bool]]) -> list[tuple[FunctionType, bool]]:
    found: dict[FunctionType, bool] = {}
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    for value in vars(module).values():
        if callable(value):
            _collect(value, getattr(value, "__self__", None) is module, found)
        if _is_helper_object(value):
            _collect_members(value, {word for method, _ in methods for word in words_of(method.__code__)}, found)
    for hook in (hook for table in hooks for hook in table.values()):
        for member in (hook, *vars(type(hook)).values()):
            _collect(member, False, found)
    return list(found.items())
