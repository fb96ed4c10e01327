"""Settings for how a plan runs. None of them changes what comes out."""

import dataclasses
from typing import Any, Self, final

from jaxrebatch.stages import checks


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How a pipeline is optimized, and what it may use. Pass it to `Dataset.with_options`.

    Each rule is on (`True`), off (`False`) or follows `apply_default_optimizations` (`None`).
    `map_vectorization` is not in the default set. Without `autotune`, blocks and `"auto"` workers
    have fixed sizes. `threads` limits the workers of each stage, and `memory_budget` the bytes that
    the pipeline buffers. Along a pipeline, the last value given for a field wins.

    >>> options = jr.Options(apply_default_optimizations=False, noop_elimination=True)
    >>> "noop_elimination" in jr.range(4).skip(0).with_options(options).explain()
    True
    """

    apply_default_optimizations: bool = True
    noop_elimination: bool | None = None
    map_and_batch_fusion: bool | None = None
    rebatch_fusion: bool | None = None
    gather_fusion: bool | None = None
    map_vectorization: bool | None = None
    autotune: bool = True
    threads: int | None = None
    memory_budget: int | None = None

    def __new__(cls, **given: Any) -> Self:
        # Merging must tell a field that was given its default from one that was left out.
        options = super().__new__(cls)
        options.__dict__["_given"] = {key: v for key, v in given.items() if v is not None}
        return options

    def __post_init__(self) -> None:
        for name in ("threads", "memory_budget"):
            if name in self.given:
                checks.integer("Options", name, self.given[name], least=1)

    @property
    def given(self) -> dict[str, Any]:
        """The fields that were set, by name."""
        return dict(self.__dict__["_given"])

    def merged(self, later: Options) -> Options:
        """These options, overridden by the fields set in `later`."""
        return Options(**self.given | later.given) if later.given else self
