"""Spares Triton's interpreter two kinds of idle work, which take two thirds of its time. No result changes."""

import dataclasses
from importlib.util import find_spec


def quicken():
    if find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # It works out whether each integer sum overflows, and asserts that only then.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    patch_language, launch, files = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once_a_launch(function):
        """It swaps the whole language for its own at each call of a device function."""
        if function.__module__ not in files:
            files.add(function.__module__)
            return patch_language(function)
        return None

    interpreter._patch_lang = once_a_launch
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: files.clear() or launch(*args, **kwargs)
