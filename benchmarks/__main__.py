"""python -m benchmarks [MODULE ...]: runs them, and rewrites their tables and the chart in docs/."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import report
from benchmarks.harness import measure

MODULES = ("core", "functions", "sequences", "files", "hosts", "scale", "sweep")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(MODULES):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose among {', '.join(MODULES)}.")
    for module in sys.argv[1:] or MODULES:
        # A process for each, so that no module inherits another's threads and caches.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            report.update_page({module: process.submit(measure, module).result()})
    report.draw_chart()
