"""Draw results of `compare --json` as an SVG: a bar for each suite, a dot for each workload."""

from __future__ import annotations

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

TITLES = {
    "f16": "f16 (against our own f32)",
    "int16": "int16 (against f32)",
    "train": "training",
    "torch": "drop-in torch modules",
}
WIDTH, LEFT, RIGHT, TOP, ROW, FOOT = 720, 210, 70, 44, 28, 52  # pixels


def label(run: dict[str, Any]) -> str:
    threads = f", {run['threads']} threads" if run["threads"] > 1 else ""
    return f"{TITLES.get(run['suite'], run['suite'])}{threads}{', AVX2' if run['avx2'] else ''}"


def draw(runs: list[dict[str, Any]]) -> str:
    rows = [(label(r), [w["lead"] for w in r["workloads"].values() if w["lead"]]) for r in runs]
    if empty := [name for name, leads in rows if not leads]:
        raise ValueError(f"no peer gave a right result to compare with in: {', '.join(empty)}")
    end = math.ceil(max(max(leads) for _, leads in rows))
    unit, bottom = (WIDTH - LEFT - RIGHT) / end, TOP + ROW * len(rows)

    def text(x: float, y: float, anchor: str, words: object) -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'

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
            text(WIDTH - 14, y + 4, "end", f"{mean:.2f}×"),
        ]
    for tick in sorted({1, *range(0, end + 1, math.ceil(end / 10))}):
        x, opacity = LEFT + tick * unit, 1 if tick == 1 else 0.15
        parts.append(f'<path d="M{x:.1f} {TOP}V{bottom}" stroke="#222" opacity="{opacity}"/>')
        parts.append(text(x, bottom + 16, "middle", tick))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="SVG")
    args = parser.parse_args()
    try:
        runs = [run for path in args.results for run in json.loads(path.read_bytes())]
        args.output.write_text(draw(runs), "utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
