"""Turns a request's sampling settings and its tokens so far into the device's next `Draw`."""

from collections import Counter
from collections.abc import Collection
from copy import copy

import numpy as np
from numpy.typing import NDArray

from kvlens.engine.request import Request
from kvlens.model.ops.interface import Draw

NO_EDITS = np.zeros((0, 3))


class Sampler:
    """As in vLLM: the repetition penalty counts the prompt too, and the other two do not."""

    def __init__(self, request: Request) -> None:
        self._request, settings = request, request.sampling
        self._position = len(request.prompt)
        self._penalises = (
            bool(settings.presence_penalty or settings.frequency_penalty)
            or settings.repetition_penalty != 1
        )
        self._counts: Counter[int] = Counter()
        penalised = dict.fromkeys(request.prompt if settings.repetition_penalty != 1 else ())
        biases = settings.logit_bias
        # token: its row of edits
        self._rows = {token: row for row, token in enumerate({**penalised, **biases})}
        self._edits = _edits(self._rows, 0.0)
        self._edits[: len(penalised), 1] = settings.repetition_penalty
        self._edits[[self._rows[token] for token in biases], 2] = list(biases.values())
        self._bans = _edits(request.stops.tokens if request.stops.min_tokens else (), -np.inf)

    def note(self, token: int) -> None:
        """Count a generated token."""
        self._position += 1
        if self._penalises:
            settings = self._request.sampling
            self._counts[token] += 1
            cost = settings.presence_penalty + settings.frequency_penalty * self._counts[token]
            self._set_edit(token, settings.repetition_penalty, cost)

    def draws(self, drafts: list[int]) -> list[Draw]:
        """The next one, and the one that would follow each of `drafts`."""
        draws, ahead = [self.draw()], self
        for token in drafts:
            ahead = copy(ahead)
            if self._penalises:
                ahead._counts, ahead._rows = ahead._counts.copy(), ahead._rows.copy()
                ahead._edits = ahead._edits.copy()
            ahead.note(token)
            draws.append(ahead.draw())
        return draws

    def draw(self) -> Draw:
        request, settings = self._request, self._request.sampling
        edits: NDArray[np.float64] = self._edits[: len(self._rows)]
        if self._position - len(request.prompt) < request.stops.min_tokens:
            banned = [self._rows[token] for token in request.stops.tokens.intersection(self._rows)]
            edits = np.concatenate([np.delete(edits, banned, 0), self._bans])
        return Draw(
            settings.temperature,
            settings.top_k,
            settings.top_p,
            settings.min_p,
            settings.seed,
            request.choice,
            self._position,
            edits,
        )

    def _set_edit(self, token: int, penalty: float, cost: float) -> None:
        row = self._rows.setdefault(token, len(self._rows))
        if row == len(self._edits):
            self._edits = np.concatenate([self._edits, np.zeros((row + 16, 3))])
        self._edits[row] = token, penalty, self._request.sampling.logit_bias.get(token, 0.0) - cost


def _edits(tokens: Collection[int], bias: float) -> NDArray[np.float64]:
    edits = np.full((len(tokens), 3), [0.0, 1.0, bias])
    edits[:, 0] = list(tokens)
    return edits
