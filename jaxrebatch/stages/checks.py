"""Checks of the arguments that stages take."""

import contextlib
import inspect
import math
import operator
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any


def integer(stage: str, argument: str, value: Any, *, least: int) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{stage}: {argument} is {value!r}. Give an integer.") from None
    if number < least:
        raise ValueError(f"{stage}: {argument} is {number}. Give {least} or more.")
    return number


def optional_integer(stage: str, argument: str, value: Any, *, least: int) -> int | None:
    return None if value is None else integer(stage, argument, value, least=least)


def integer_by_path(stage: str, argument: str, value: Any) -> int | dict[str, int]:
    """A positive integer, or a map of paths to such."""
    if not isinstance(value, Mapping):
        return integer(stage, argument, value, least=1)
    return {path: integer(stage, argument, value[path], least=1) for path in sorted(value)}


def paths(stage: str, argument: str, value: Any) -> bool | tuple[str, ...] | None:
    """One path or several, or a bool for all leaves or none."""
    if value is None or isinstance(value, bool):
        return value
    names = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'{stage}: {argument} is {value!r}. Give leaf paths, such as ["a/b", "0"].')
    return tuple(sorted(names))


def function(stage: str, argument: str, value: Any, takes: str = "element") -> None:
    """`takes` lists the parameters that it is called with."""
    if not callable(value):
        raise TypeError(f"{stage}: {argument} is a {type(value).__name__}. Give a function.")
    if isinstance(value, types.FunctionType):
        code, given = value.__code__, takes.count(",") + 1
        most = math.inf if code.co_flags & inspect.CO_VARARGS else code.co_argcount
        if not code.co_argcount - len(value.__defaults__ or ()) <= given <= most:
            raise TypeError(
                f"{stage}: {argument} is called as {argument}({takes}), but takes "
                f"({', '.join(code.co_varnames[: code.co_argcount])}). Change its parameters. An "
                "element that is a tuple is one argument, so unpack it inside the function."
            )


def choice(stage: str, argument: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{stage}: {argument} is {value!r}. Give one of {list(choices)}.")


@contextlib.contextmanager
def naming(stage: str) -> Iterator[None]:
    """Puts the stage's name in front of the errors that our own helpers raise."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        if len(error.args) == 1 and not str(error).startswith(f"{stage}:"):
            error.args = (f"{stage}: {error}",)
        raise
