"""Tables for terminals and notebooks."""

import html
from collections.abc import Sequence

from jaxrebatch.stages.batching import ENDLESS
from jaxrebatch.stages.stage import Stage, outline_stages


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], caption: str) -> str:
    first, *widths = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    lines = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=True)]).rstrip()
        for name, *cells in (header, *rows)
    ]
    return "\n".join([*lines, caption])


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]], caption: str) -> str:
    def text(words: str) -> str:
        # Notebooks typeset what stands between dollar signs, unless it is code.
        return f'<code style="white-space:pre-wrap;background:none">{html.escape(words)}</code>'

    def line(tag: str, cells: Sequence[str]) -> str:
        inner = "".join(f'<{tag} style="text-align:left">{text(cell)}</{tag}>' for cell in cells)
        return f"<tr>{inner}</tr>"

    body = "".join(line("td", row) for row in rows)
    head = f"<thead>{line('th', header)}</thead>"
    return f"<table>{head}<tbody>{body}</tbody></table><p>{text(caption)}</p>"


def plan_table(plan: Stage, more: Sequence[str], caption: str) -> str:
    def length(stage: Stage) -> str:
        return {None: "unknown", ENDLESS: "endless"}.get(stage.length) or f"{stage.length:,}"

    rows = [
        [line, "indexed" if stage.indexed else "stream", length(stage)]
        for line, stage in outline_stages(plan)
    ]
    return html_table(["stage", "kind", "elements"], rows + [[x, "", ""] for x in more], caption)
