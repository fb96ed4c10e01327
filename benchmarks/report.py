"""The tables and the chart of docs/performance.md."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness import OURS, Figure, Result, short

DOCS = Path(__file__).parent.parent / "docs"


def tables(rows: Sequence[Result | Figure]) -> str:
    races = [row for row in rows if isinstance(row, Result) and row.peer]
    figures = [row for row in rows if isinstance(row, Figure)]
    lines = []
    if races:
        lines += [
            "| Workload | Rows/s | Fastest peer | Its rows/s | Ratio | Target | Limit | Of the limit "
            "| Ratio without index arrays |",
            "|---|--:|---|--:|--:|--:|--:|--:|--:|",
        ]
    for race in races:
        ratio = f"{race.ratio:.2f}x" if race.ratio >= (race.target or 0) else f"*{race.ratio:.2f}x*"
        cells = [
            race.workload,
            short(race.rates[OURS]),
            race.peer,
            short(race.rates[race.peer]),
            ratio,
        ]
        cells += [
            f"{race.target:g}x" if race.target else "",
            short(race.limit) if race.limit else "",
            f"{race.rates[OURS] / race.limit:.0%}" if race.limit else "",
        ]
        cells.append(f"{other:.2f}x" if (other := race.ratio_without_loops) else "")
        lines.append(f"| {' | '.join(cells)} |")
    if figures:
        lines += [""] * bool(races) + ["| Measurement | Result | Target |", "|---|--:|---|"]
    lines += [
        f"| {row.workload} | {short(row.value)} {row.unit} | {row.target} |" for row in figures
    ]
    return "\n".join(lines).replace("__getitems__", "`__getitems__`")


def update_page(results: Mapping[str, Sequence[Result | Figure]]) -> None:
    """Replaces what stands between each module's two markers."""
    page = (path := DOCS / "performance.md").read_text()
    for module, rows in results.items():
        pattern = re.compile(f"(<!-- {module} -->\n).*?(<!-- end -->)", re.DOTALL)
        page = pattern.sub(lambda found, rows=rows: f"{found[1]}{tables(rows)}\n{found[2]}", page)
    path.write_text(page)


def draw_chart() -> None:
    """Draws the ratios that the page holds, but for those of features, the sweep and the GPU."""
    import matplotlib.pyplot as plt

    page = re.sub(
        "<!-- (features|sweep|gpu) -->.*?<!-- end -->",
        "",
        (DOCS / "performance.md").read_text(),
        flags=re.DOTALL,
    )
    rows = re.findall(
        r"^\| (.*?) \|(?:[^|]*\|){3} \*?([\d.]+)x\*? \| (\d+)x \|", page, re.MULTILINE
    )[::-1]
    names, ratios, targets = (
        [row[0] for row in rows],
        *([float(row[n]) for row in rows] for n in (1, 2)),
    )
    figure, axes = plt.subplots(figsize=(9, 0.3 * len(rows) + 1.2), layout="constrained")
    colours = [
        "#2a7ab0" if ratio >= target else "#d98c3f"
        for ratio, target in zip(ratios, targets, strict=True)
    ]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.secondary_yaxis("right").set_ticks(range(len(rows)), [f"{r:.2f}x" for r in ratios])
    axes.scatter(targets, names, marker="|", color="black", label="target", zorder=3)
    axes.set(
        xscale="log",
        xlabel="speed, as a multiple of the fastest tuned peer's",
        xlim=(min(ratios) / 2, 2 * max(ratios)),
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(y=0.01)
    axes.legend(loc="upper right")
    figure.savefig(DOCS / "performance.png", dpi=110)
