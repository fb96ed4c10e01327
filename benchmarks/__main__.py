"""python -m benchmarks [MODULE ...]: runs them, and rewrites their tables and the chart in docs/."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import report
from benchmarks.harness import measure

MODULES = ("core", "functions", "features", "sequences", "files", "hosts", "scale", "sweep", "gpu")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(MODULES):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose among {', '.join(MODULES)}.")
    for module in sys.argv[1:] or MODULES:
        os.environ["JAX_PLATFORMS"] = "" if module == "gpu" else "cpu"
        # A process for each, so that no module inherits another's threads and caches.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            if rows := process.submit(measure, module).result():  # "gpu" may have none.
                report.update_page({module: rows})
    report.draw_chart()
