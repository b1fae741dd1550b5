"""What one more row would add to a step, as measured.

A step reads the weights while it computes its rows, so it is taken to last the hypotenuse of those
two times. Whatever it takes beyond that is put down to attention.
"""

import math

OUTPUT_LAYER = 1.25  # what a row with logits costs, over one without
ATTENDING_STREAMS = 4  # with fewer, attention waits for memory, and a draft shares its reads


class Costs:
    """Times are in units of a step of one row."""

    def __init__(self, lone_row_seconds: float) -> None:
        self._unit = lone_row_seconds
        self._row, self._attention = 0.2, 0.0  # each for one row

    def note_step(self, rows: int, seconds: float, token_seconds: float) -> None:
        """It had no prompt in it. `token_seconds` is the least that a row has taken in any step."""
        self._unit = min(self._unit, seconds)  # the machine may have been busy at the start
        self._row = OUTPUT_LAYER * token_seconds / self._unit
        attention = max(seconds / self._unit - self._products(rows), 0) / rows
        # A step can be late by any amount, so no one step counts for much.
        self._attention += 0.1 * min(attention - self._attention, self._attention + self._row)

    def slowdown(self, streams: int, rows: int) -> float:
        """By what share one more drafted row would lengthen a step that has `rows`."""
        attention = self._attention * min(streams / ATTENDING_STREAMS, 1)
        before = self._products(rows) + self._attention * streams + attention * (rows - streams)
        return (self._products(rows + 1) - self._products(rows) + attention) / before

    def _products(self, rows: int) -> float:
        return math.hypot(1, self._row * rows)
