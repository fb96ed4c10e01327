"""Saving iterators with Orbax.

An iterator is a v1 checkpointable as it is. `IteratorSave` and `IteratorRestore` are its arguments
for `CheckpointManager`. Both write one JSON file for each host, and read all of them.

>>> import tempfile
>>> import orbax.checkpoint as ocp
>>> from jaxrebatch.checkpoint import IteratorRestore, IteratorSave
>>> saved, restored = iter(jr.range(5)), iter(jr.range(5))
>>> saved.skip(2)
>>> with tempfile.TemporaryDirectory() as folder, ocp.CheckpointManager(folder) as manager:
...     _ = manager.save(saved.step, args=ocp.args.Composite(data=IteratorSave(saved)))
...     manager.wait_until_finished()
...     _ = manager.restore(2, args=ocp.args.Composite(data=IteratorRestore(restored)))
>>> int(next(restored))
2
"""

import dataclasses
import itertools
import json
from collections.abc import Coroutine
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import v1

_saves = itertools.count()  # Hosts save in the same order, so this names their barriers alike.


def _write(directory: Any, state: dict[str, Any]) -> None:
    (directory / f"iterator-{jax.process_index()}.json").write_text(json.dumps(state))


def _restore(iterator: Any, directory: Any) -> None:
    states = []
    for file in sorted(
        directory.glob("iterator-*.json"), key=lambda file: (len(file.name), file.name)
    ):
        try:
            states.append(json.loads(file.read_bytes()))
        except ValueError as error:
            raise ValueError(
                f"the iterator's state in {file} is damaged ({error}). Restore an earlier checkpoint."
            ) from None
    if not states:
        raise FileNotFoundError(
            f"{directory} holds no iterator's state. Restore the iterator under the name that it "
            "was saved with."
        )
    iterator.set_state(states)


def begin_save(iterator: Any, directory: Any) -> Coroutine[Any, Any, None]:
    """The v1 save. The state is taken now: the iterator moves on before the rest runs."""
    state, number = iterator.get_state(), next(_saves)

    async def finish() -> None:
        path = await directory.await_creation()
        _write(path, state)
        # Orbax would otherwise commit the checkpoint without waiting for a slow host's file.
        await v1.multihost.sync_global_processes("jaxrebatch:save", operation_id=str(number))

    return finish()


def begin_load(iterator: Any, directory: Any) -> Coroutine[Any, Any, None]:
    """The v1 load. It restores now, since Orbax reports a later error as a wrong handler."""
    _restore(iterator, directory)

    async def finish() -> None:
        return None

    return finish()


class IteratorHandler(ocp.CheckpointHandler):  # type: ignore[misc]
    """The handler behind the two arguments. Checkpoints store its qualified name."""

    def save(self, directory: Any, args: IteratorSave) -> None:
        _write(directory, args.item.get_state())

    def restore(self, directory: Any, args: IteratorRestore | None = None) -> Any:
        if args is None or args.item is None:
            raise ValueError("an iterator is restored in place. Pass IteratorRestore(iterator).")
        _restore(args.item, directory)
        return args.item


@dataclasses.dataclass
class IteratorSave(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Has `CheckpointManager.save` write an iterator's state."""

    item: Any


@dataclasses.dataclass
class IteratorRestore(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Has `CheckpointManager.restore` set an iterator's state, in place."""

    item: Any = None


ocp.args.register_with_handler(IteratorHandler, for_save=True)(IteratorSave)
ocp.args.register_with_handler(IteratorHandler, for_restore=True)(IteratorRestore)
