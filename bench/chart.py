"""Draws the first table of docs/performance.md as performance.svg: `python bench/chart.py`."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
WIDTH, LEFT, TOP, ROW, LONGEST = 640, 70, 44, 40, 440
OURS, PEER = "#2563eb", "#9ca3af"


def first_table(page: str) -> list[dict[str, str]]:
    lines = re.findall(r"(?m)(?:^\|.*\n)+", page)[0].splitlines()
    head, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(head, row, strict=True)) for row in rows]


def bar(y: int, share: float, colour: str, label: str) -> str:
    length = round(share * LONGEST)
    box = f'<rect x="{LEFT}" y="{y}" width="{length}" height="14" fill="{colour}"/>'
    return f'{box}<text x="{LEFT + length + 6}" y="{y + 12}">{label}</text>'


def draw(rows: list[dict[str, str]]) -> str:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{TOP + ROW * len(rows)}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="24" font-weight="bold">Time, as a share of the faster peer\'s</text>',
    ]
    for index, row in enumerate(rows):
        y, peers = TOP + index * ROW, (name for name in ("vLLM", "llama.cpp") if row[name])
        seconds, peer = min((float(row[name]), name) for name in peers)
        label = f"kvlens, {row['Speed-up']} as fast"
        parts.append(f'<text x="10" y="{y + 20}">{row["Workload"]}</text>')
        parts += bar(y, 1, PEER, peer), bar(y + 16, float(row["kvlens"]) / seconds, OURS, label)
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(draw(first_table(PAGE.read_text("utf-8"))), "utf-8")
