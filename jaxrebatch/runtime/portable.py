"""Errors that keep their type, notes and traceback on the way from another process."""

import dataclasses
import pickle
import traceback
from typing import Any

from jaxrebatch.runtime.pickling import dumps


class WorkerTraceback(Exception):  # noqa: N818
    """The cause of an error from another process: its traceback there, as text."""


def portable(error: Exception) -> Any:
    """A stand-in that unpickles as `error`."""
    return _PortableError(error)


@dataclasses.dataclass(frozen=True)
class _PortableError:
    """Pickles even an error whose `__init__` does not take its `args`."""

    error: Exception

    def __reduce__(self) -> tuple[Any, ...]:
        error = self.error
        trace = "\n" + "".join(traceback.format_exception(error))
        notes = {"__notes__": getattr(error, "__notes__", [])}
        candidates = [error, _Bare(type(error), error.args, vars(error))]
        for candidate in candidates:
            try:
                if str(pickle.loads(dumps(candidate))) == str(error):
                    return _with_trace, (candidate, notes, trace)
            except Exception:
                continue
        return _with_trace, (_Bare(type(error), (str(error),), {}), notes, trace)


@dataclasses.dataclass(frozen=True)
class _Bare:
    kind: type[Exception]
    args: tuple[Any, ...]
    fields: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_init, (self.kind, self.args), self.fields


def _without_init(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    return kind.__new__(kind, *args)


def _with_trace(error: Exception, notes: dict[str, Any], trace: str) -> Exception:
    vars(error).update(notes)
    error.__cause__ = WorkerTraceback(trace)
    return error
