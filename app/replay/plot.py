"""Hit rate against size, in plain text."""

import math

import numpy as np

WIDTH, HEIGHT, BAR = 64, 15, 40  # characters
STEPS = 0.002, 0.005, 0.01, 0.02, 0.025, 0.04, 0.05, 0.08, 0.1, 0.15, 0.2  # of which five fit
Curves = dict[str, list[float]]  # by policy: a hit rate for each size


def plot(sizes: list[int], curves: Curves) -> list[str]:
    """`sizes` ascend. Each policy is drawn with its initial, and the first lies on top."""
    most = max(max(rates) for rates in curves.values())
    if len(sizes) == 1:
        lengths = {name: round(BAR * rate / (most or 1)) for name, (rate,) in curves.items()}
        return [f"{name:<9}|{'#' * length}" for name, length in lengths.items()]
    top = 5 * next(step for step in STEPS if 5 * step >= most)
    span = math.log(sizes[-1] / sizes[0])
    columns = [round((WIDTH - 1) * math.log(size / sizes[0]) / span) for size in sizes]
    grid = np.full((HEIGHT + 1, WIDTH), " ")
    rows = {name: np.array(rates) / top * HEIGHT for name, rates in curves.items()}
    for heights in rows.values():
        between = np.arange(0, WIDTH, 2)
        grid[np.rint(np.interp(between, columns, heights)).astype(int), between] = "."
    for name, heights in reversed(rows.items()):
        grid[np.rint(heights).astype(int), columns] = name[0].upper()
    lines = []
    for row in range(HEIGHT, -1, -1):
        label = f"{100 * top * row / HEIGHT:.3g}%" if row % (HEIGHT // 5) == 0 else ""
        lines.append(f"{label:>6} |{''.join(grid[row])}".rstrip())
    ticks = ""
    for size, column in zip(sizes, columns, strict=True):
        start = 8 + column - len(label := _short(size)) // 2
        ticks = ticks.ljust(start) + label if start > len(ticks) else ticks
    key = "   ".join(f"{name[0].upper()} {name}" for name in curves)
    return [*lines, f"{'+':>8}{'-' * WIDTH}", ticks, f"{'':8}Tokens, on a log scale.   {key}"]


def _short(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.3g}{' kMGT'[power].strip()}"
