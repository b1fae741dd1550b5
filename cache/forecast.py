"""Learns how soon each kind of run is used again, and so what keeping one is worth.

A *spell* is one wait of a run for its next use, and its *hazard* is the rate of hits at each age.
That rate is fitted as a product of factors, each looked up by a few of the run's traits. So what is
learnt of one trait serves every run that has it, and little traffic is needed.
"""

from bisect import bisect_right
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

# Time counts visits. Ages fall into bands of half an octave, which start at these.
EDGES = sorted({0, *(int(2 ** (step / 2)) for step in range(39))})
BANDS = len(EDGES)
WIDTHS = np.diff(EDGES, append=2 * EDGES[-1])
BAND_OF_AGE = np.repeat(np.arange(BANDS, dtype=np.int8), np.diff(EDGES, append=EDGES[-1] + 1))
# Before any evidence every band gets the same share of hits, so the oldest is worth least: LRU.
FIRST_GUESS = 0.05 / WIDTHS
STILL_OPEN = np.iinfo(np.int64).max


class Role(IntEnum):
    FRESH = 0  # the end of a sequence, past all that was known
    CONTINUED = 1  # an earlier sequence's end, and what this one added: a turn of a chat
    SHARED = 2  # a prefix from which sequences go different ways
    LEFT = 3  # the rest of a run, past where a later sequence turned off


class Traits(NamedTuple):
    role: Role
    uses: int  # before this one
    blocks: int  # the new ones, at the end of a sequence; otherwise all
    gap: int | None = None  # visits since the use before
    generated: int = 0  # tokens


# Traits are taken by their logarithms. Some decide when a run comes back, and some only whether.
TIMINGS = ROLES, GAPS, REPLIES = len(Role), BANDS // 2 + 2, 7
CHANCES = _, USES, SIZES = ROLES, 8, 16


class Factor:
    """A number for each of some cells. Every place in a table belongs to one cell."""

    def __init__(self, cells: Ints, doubt: float) -> None:
        """A cell stays near 1 until it was due about `doubt` hits."""
        self._cells, self._doubt = cells.ravel(), doubt
        self.values = np.ones(cells.size)  # by place

    def fit(self, hits: Floats, due: Floats) -> None:
        """`due`, the hits that the whole model predicts at each place, is brought up to date."""
        due /= self.values
        seen, expected = (np.bincount(self._cells, x) + self._doubt for x in (hits, due))
        self.values = (seen / expected)[self._cells]
        due *= self.values


class Forecast:
    def __init__(self, spells: int) -> None:
        """It learns from the last `spells`, and knows no others."""
        self.capacity, self.opened, self._next_fit = spells, 0, 0
        self._timing, self._chance, self._start, self._end = np.zeros((4, spells), np.int64)
        self._hit = np.zeros(spells)
        role, gap, reply, band = np.indices((*TIMINGS, BANDS))
        lateness = np.where(gap > 0, np.clip(band - 2 * gap, -8, 8) + 9, 0)  # against its last gap
        self._by_age = [  # from broad to narrow, so that the narrow ones are only corrections
            Factor(band, 1),
            Factor(band // 4 * ROLES + role, 2),
            Factor(band * ROLES + role, 16),
            Factor(lateness * ROLES + role, 4),
            Factor(band // 3 * REPLIES + reply, 8),
        ]
        role, uses, size = np.indices(CHANCES)
        self._ageless = [Factor(uses * ROLES + role, 4), Factor(size * ROLES + role, 4)]
        self._rates = np.tile(FIRST_GUESS, (ROLES * GAPS * REPLIES, 1))  # [timing, band]
        self._scales, self._worth = np.ones(role.size), self._rates
        self._rise = np.zeros_like(self._rates)

    def open(self, traits: Traits, now: int) -> int:
        """Start a spell, and return its number."""
        role, uses, blocks, gap, generated = traits
        gap = 0 if gap is None else (bisect_right(EDGES, gap) + 1) // 2
        reply = min((generated.bit_length() + 1) // 2, REPLIES - 1)
        uses, size = min(uses.bit_length(), USES - 1), min(blocks.bit_length(), SIZES - 1)
        slot = self.opened % self.capacity
        self._timing[slot] = (role * GAPS + gap) * REPLIES + reply
        self._chance[slot] = (role * USES + uses) * SIZES + size
        self._start[slot], self._end[slot], self._hit[slot] = now, STILL_OPEN, 0
        self.opened += 1
        return self.opened - 1

    def close(self, spell: int, when: int, hit: float) -> None:
        """`hit` is the share of the run that was used. With 0, the wait just counts no further."""
        if self.opened - spell <= self.capacity:
            self._end[spell % self.capacity], self._hit[spell % self.capacity] = when, hit

    def worth(self, spell: int, now: int) -> float:
        """The hits to expect from a block of its run, for each visit that it is kept."""
        slot = spell % self.capacity
        age = now - self._start.item(slot)
        place = self._timing.item(slot), (band := bisect_right(EDGES, age) - 1)
        worth: float = self._worth.item(place) + self._rise.item(place) * (age - EDGES[band])
        return worth * float(self._scales.item(self._chance.item(slot)))

    def worths(self, spells: Ints, now: int) -> Floats:
        slots = spells % self.capacity
        ages = now - self._start[slots]
        places = self._timing[slots], (bands := BAND_OF_AGE.take(ages, mode="clip"))
        worths: Floats = self._worth[places] + self._rise[places] * (ages - np.take(EDGES, bands))
        return worths * self._scales.take(self._chance[slots])

    def learn(self, now: int) -> None:
        """Now and then, take one more round of a Poisson regression over all known spells."""
        if now < self._next_fit:
            return
        self._next_fit = now + min(max(now // 16, 16), self.capacity // 64)
        known = slice(min(self.opened, self.capacity))
        chance, hit, shape = self._chance[known], self._hit[known], self._rates.shape
        ages = np.maximum(np.minimum(self._end[known], now) - self._start[known], 0)
        bands = BAND_OF_AGE.take(ages, mode="clip")
        places, into_band = self._timing[known] * BANDS + bands, ages - np.take(EDGES, bands) + 0.5

        def by_place(values: Floats) -> Floats:
            return np.bincount(places, values, self._rates.size).reshape(shape).astype(float)

        scales = self._scales[chance]
        ended = by_place(scales)
        outlived = ended.sum(1, keepdims=True) - ended.cumsum(1)
        waited = outlived * WIDTHS + by_place(scales * into_band)
        rates = _fit(self._by_age, by_place(hit).ravel(), (waited * self._rates).ravel())
        self._rates = rates.reshape(shape) * FIRST_GUESS
        whole = self._rates * WIDTHS
        due = (whole.cumsum(1) - whole).take(places) + self._rates.take(places) * into_band
        totals = (np.bincount(chance, x, len(self._scales)) for x in (hit, due * scales))
        self._scales = _fit(self._ageless, *(total.astype(float) for total in totals))
        self._worth = _best_yield(self._rates)
        # Worth grows within a band as a run's time nears, or a newer run would always displace it.
        self._rise[:, :-1] = np.maximum(np.diff(self._worth), 0) / WIDTHS[:-1]


def _fit(factors: list[Factor], hits: Floats, due: Floats) -> Floats:
    product = np.ones(len(hits))
    for factor in factors:
        factor.fit(hits, due)
        product *= factor.values
    return product


def _best_yield(rates: Floats) -> Floats:
    """From each band on: hits over time held, if it is held for the best number of bands.

    So a run that is not yet due is worth its wait, as while a user reads a reply.
    """
    best = rates.T.copy()  # [band, timing]
    hits = -np.expm1(-best * WIDTHS[:, None])
    stays, time = 1 - hits, hits / best
    for span in (1, 2, 4, 8, 16):  # each round doubles the bands that are looked ahead
        hits[:-span] += stays[:-span] * hits[span:]
        time[:-span] += stays[:-span] * time[span:]
        stays[:-span] *= stays[span:]
        np.maximum(best, hits / time, out=best)
    return best.T
