"""Starting transfers to a GPU early enough for them to overlap the training step.

A transfer there waits for all computations that were launched before it. A loop that does not wait
for its results launches each step at once, so the next batch must be on its way by then.
"""

import collections
from collections.abc import Callable, Generator

LEAD = 2  # With one step, a large batch's transfer still begins too late.


def held_back[T](
    placed: Generator[tuple[T, int, int]], lead: Callable[[], int], most_bytes: int
) -> Generator[tuple[T, int, int]]:
    """Gives each `(item, steps, bytes)` once `lead()` later steps are placed too, or more than
    `most_bytes` are held. The first one comes at once."""
    held: collections.deque[tuple[T, int, int]] = collections.deque()

    def released(needed: int) -> Generator[tuple[T, int, int]]:
        while held and (
            sum(steps for _, steps, _ in held) - held[0][1] >= needed
            or sum(nbytes for _, _, nbytes in held) > most_bytes
        ):
            yield held.popleft()

    is_first = True
    try:
        for entry in placed:
            held.append(entry)
            del entry
            yield from released(0 if is_first else lead())
            is_first = False
    except Exception:
        yield from released(0)  # They came before the error.
        raise
    finally:
        placed.close()
    yield from released(0)
