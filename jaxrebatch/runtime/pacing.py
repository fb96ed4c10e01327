"""Choosing block sizes from the time and memory that blocks take."""

from jaxrebatch.io.reader import Reader
from jaxrebatch.stages.functions import Map
from jaxrebatch.stages.options import Options
from jaxrebatch.stages.stage import Stage

DEFAULT_BUDGET = 512 << 20
CHEAP_SECONDS = 0.016
_CHEAP_BYTES = 32 << 20
_INSTANT_SECONDS, _POLITE_SECONDS, _SLOW_SECONDS = 0.001, 0.003, 0.1
_MOST_ELEMENTS = 1 << 16
HANDOVER_SECONDS = 300e-6  # What a step costs more when another thread makes it.


def buffer_bytes(options: Options) -> int:
    """What one buffer may hold. There are several, with a block on its way between each two."""
    return (options.memory_budget or DEFAULT_BUDGET) // 8


def idle_bytes(options: Options) -> int:
    """What may be kept of freed blocks, for reuse: three of the largest."""
    return buffer_bytes(options) * 3 // 2


def block_bytes(plan: Stage, options: Options) -> int:
    """What one block may hold. Each stream, reader and stage with workers keeps some of its own."""
    keepers = sum(
        not s.indexed or isinstance(s, Reader) or (isinstance(s, Map) and s.workers.count != 0)
        for s in plan.walk()
    )
    return min(_CHEAP_BYTES, buffer_bytes(options) // (2 + keepers))


class Hurry:
    """A loop is hurried if it comes back sooner than a thread could hand it a step, and so had
    better make the step itself."""

    def __init__(self, after_steps: int) -> None:
        self._after_steps, self._quick_steps = after_steps, 0

    def __bool__(self) -> bool:
        return self._quick_steps >= self._after_steps

    def record(self, steps: int, *, was_quick: bool) -> None:
        if was_quick:
            self._quick_steps += steps
        else:  # One slow turn, such as a garbage collection, is forgiven.
            self._quick_steps = min(self._quick_steps, 2 * self._after_steps) // 2


class Pacer:
    """Starts at one element, so that the first comes at once, and grows while blocks stay cheap."""

    def __init__(self, most_bytes: int, *, autotune: bool, exact: bool = False) -> None:
        self._exact = exact  # Each block holds just what was wanted when it was started.
        self.size = 1
        self._most = 32  # For a reader who needs more than `size`.
        self._autotune = autotune
        self._most_bytes = most_bytes
        self._last = (0, 0.0)
        self._amortizing = True
        self._patience = CHEAP_SECONDS

    def wanted(self, asked: int, *, eager: bool) -> int:
        """The size of the next block, for a reader who needs `asked` elements."""
        if not self._autotune:
            return min(asked, _MOST_ELEMENTS)
        # A large demand is met in parts, between which a stream can be closed.
        return min(max(asked, self.size if eager else 1), self._most)

    def record(self, wanted: int, count: int, nbytes: int, seconds: float, idle: float = 0) -> None:
        """`idle` is the time since the block before, if this one was made in the background."""
        if self._exact and count:
            wanted = count  # It may have been started earlier, when another size was wanted.
        self._adjust_patience(wanted, seconds)
        in_time = wanted * self._patience / max(seconds, 1e-9)
        is_large = 8 * nbytes > self._most_bytes
        if self._amortizing and seconds < _SLOW_SECONDS:
            in_time = max(in_time, 2 * wanted)
        elif is_large and seconds < _SLOW_SECONDS:
            # Another size would take fresh memory, whose page faults make that look slow too.
            in_time = max(in_time, wanted)
        in_bytes = count * self._most_bytes / nbytes if nbytes else _MOST_ELEMENTS
        # The next block is made while this one is used up, so it must not take much longer.
        largest = wanted * (4 if seconds < _INSTANT_SECONDS else 2)
        # Once it keeps up, longer blocks would only hog the GIL, and larger ones the memory.
        keeps_up = idle > seconds and (seconds > _POLITE_SECONDS or is_large)
        # Each stage of a stream holds blocks of its own, so growth costs more there than it saves.
        is_ample = not self._exact and 4 * nbytes > self._most_bytes
        if keeps_up or is_ample:
            largest = max(wanted, self.size)
        size = int(max(1, min(largest, in_time, in_bytes, _MOST_ELEMENTS)))
        # Powers of two keep the blocks of neighbouring stages in line, so that few are joined.
        self.size = 1 << size.bit_length() - 1
        self._most = int(max(self.size, min(max(8 * self.size, 256), in_bytes)))

    def _adjust_patience(self, wanted: int, seconds: float) -> None:
        """A slow call, to a remote store for one, may cost the same however much it fetches. So
        slow blocks double until that makes them slower, and then keep the time that they took."""
        (last_wanted, last_seconds), self._last = self._last, (wanted, seconds)
        if not self._amortizing or seconds <= self._patience:
            return
        has_grown = 0 < last_wanted < wanted
        if seconds > _SLOW_SECONDS or (has_grown and seconds > 1.5 * last_seconds):
            self._amortizing = not last_wanted  # A slow first block may be compiling.
        elif has_grown:
            self._patience = min(2 * seconds, _SLOW_SECONDS)
