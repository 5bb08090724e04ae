"""Draw what the benchmarks printed as an SVG: a bar for each table, and a dot for each lead."""

from __future__ import annotations

import argparse
import math
import re
import statistics
from collections.abc import Sequence
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, ROW, FOOT = 860, 330, 150, 44, 28, 52  # pixels


def leads_in(printed: str) -> list[float]:
    """The numbers in each column whose heading is "lead". Columns end where their headings do."""
    leads, end = [], 0
    for line in printed.splitlines():
        if heading := re.search(r"  lead(?=  |$)", line):
            end = heading.end()
        elif len(line) >= end > 0 and (cell := re.search(r"  (\d+\.\d+)$", line[:end])):
            leads.append(float(cell[1]))
    return leads


def draw(rows: Sequence[tuple[str, list[float]]]) -> str:
    if empty := [name for name, leads in rows if not leads]:
        raise ValueError(f"there is no lead in the table of: {', '.join(empty)}")
    end = math.ceil(max(max(leads) for _, leads in rows))
    unit, bottom = (WIDTH - LEFT - RIGHT) / end, TOP + ROW * len(rows)

    def text(x: float, y: float, anchor: str, words: object) -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(str(words))}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + FOOT}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(WIDTH / 2, 24, "middle", "Speed of rnnprim, with the fastest peer at 1"),
        text(WIDTH / 2, bottom + 42, "middle", "Bar: geometric mean. Dots: single workloads."),
    ]
    for index, (name, leads) in enumerate(rows):
        y, mean = TOP + ROW * index + ROW // 2, statistics.geometric_mean(leads)
        parts += [
            text(LEFT - 10, y + 4, "end", name),
            f'<rect x="{LEFT}" y="{y - 9}" width="{mean * unit:.1f}" height="18" fill="#8fbce6"/>',
            *(f'<circle cx="{LEFT + v * unit:.1f}" cy="{y}" r="2.5" opacity=".6"/>' for v in leads),
            text(WIDTH - 14, y + 4, "end", f"{mean:.2f}×, lowest {min(leads):.2f}"),
        ]
    for tick in sorted({1, *range(0, end + 1, math.ceil(end / 10))}):
        x, opacity = LEFT + tick * unit, 1 if tick == 1 else 0.15
        parts.append(f'<path d="M{x:.1f} {TOP}V{bottom}" stroke="#222" opacity="{opacity}"/>')
        parts.append(text(x, bottom + 16, "middle", tick))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bar", nargs=2, action="append", required=True, metavar=("TITLE", "FILE"))
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="SVG")
    args = parser.parse_args()
    try:
        rows = [(title, leads_in(Path(file).read_text("utf-8"))) for title, file in args.bar]
        args.output.write_text(draw(rows), "utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
