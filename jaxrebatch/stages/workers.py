"""Where a stage's function runs."""

import dataclasses
from concurrent.futures import Executor
from typing import Any, Literal

from jaxrebatch.stages import checks

type WorkerCount = int | Literal["auto"]
type ExecutorChoice = Literal["thread", "process"] | Executor


@dataclasses.dataclass(frozen=True, eq=False)
class Workers:
    """A count of 0 means the thread that reads the pipeline."""

    count: WorkerCount = 0
    executor: ExecutorChoice = "thread"

    @classmethod
    def checked(cls, stage: str, count: WorkerCount, executor: ExecutorChoice) -> Workers:
        if not isinstance(executor, Executor) and executor not in ("thread", "process"):
            raise ValueError(
                f'{stage}: executor is {executor!r}. Give "thread", "process" or a '
                "concurrent.futures.Executor."
            )
        if isinstance(count, str):
            checks.choice(stage, "workers", count, ["auto"])
        else:
            count = checks.integer(stage, "workers", count, least=0)
        # Whoever names an executor means it to be used.
        return cls("auto" if count == 0 and executor != "thread" else count, executor)

    def details(self) -> dict[str, Any]:
        if not self.count:
            return {}
        name = self.executor if isinstance(self.executor, str) else type(self.executor).__name__
        return {"workers": self.count, "executor": name}
