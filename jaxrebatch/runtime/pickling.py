"""Pickling by value, also of code whose annotations or imports Python has put off."""

import annotationlib
import contextlib
import functools
import importlib
import io
import sys
import types
from typing import Any

from jaxrebatch.extras import require


def dumps(value: object) -> bytes:
    _pickler()(file := io.BytesIO()).dump(value)
    return file.getvalue()


@functools.cache
def _pickler() -> Any:
    base = require("cloudpickle", "process").Pickler

    class Pickler(base):  # type: ignore[misc,valid-type]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, annotationlib.ForwardRef):  # It holds its module's globals.
                return annotationlib.ForwardRef, (value.__forward_arg__,)
            if not isinstance(value, types.FunctionType):
                return super().reducer_override(value)
            try:
                if super().reducer_override(value) is NotImplemented:  # It goes by name.
                    return NotImplemented
            except NameError:  # An annotation names what only a type checker imports.
                value = _without_annotations(value)
            _finish_lazy_imports(value)
            return super().reducer_override(value)

    return Pickler


def _without_annotations(fn: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(
        fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__, fn.__kwdefaults__
    )
    copy.__qualname__, copy.__module__, copy.__dict__ = fn.__qualname__, fn.__module__, vars(fn)
    return copy


def _finish_lazy_imports(fn: types.FunctionType) -> None:
    if sys.version_info >= (3, 15):
        names = _names(fn.__code__)
        for name in names:
            if isinstance(fn.__globals__.get(name), types.LazyImportType):
                eval(name, fn.__globals__)  # Using a name replaces its placeholder.
        for module in [x for x in list(sys.lazy_modules) if names.issuperset(x.split("."))]:
            with contextlib.suppress(ImportError):  # Names from modules are listed too.
                importlib.import_module(module)


def _names(code: types.CodeType) -> set[str]:
    """The globals and attributes that `code` uses."""
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)
