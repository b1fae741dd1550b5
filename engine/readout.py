"""The output layer's part of a step: scoring prompts, and drawing each sequence's next token.

It reads final hidden states from their pages, or from the step that is computing them. Those are
the same bits, so a hit and a miss give the same answer.

It is also the verifier of drafts. Every token is drawn from the model's own logits, with the noise
of its position; a draft only decides whether the row after it counts.
"""

from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvlens.engine.request import Score
from kvlens.engine.runner import Forward
from kvlens.engine.scheduler import Span
from kvlens.engine.sequence import Sequence
from kvlens.model.decoder import Decoder
from kvlens.model.ops.interface import SCORE, Draw
from kvlens.model.storage import HiddenPages, indices

GRAMMAR_WAIT_SECONDS = 0.005
Scores = NDArray[np.void]  # of SCORE
Run = list[tuple[int, Score | None]]  # new tokens: accepted drafts, and one more


class Scoring(NamedTuple):
    span: Span
    scores: Scores  # one for each position of the span, as the cache had them
    missing: NDArray[np.int64]  # those of them that it lacked


class Drawing(NamedTuple):
    """One slice of logits. Its tensors are on their way to the host."""

    sequences: list[Sequence]  # by row: one for its next token, then one for each of its drafts
    tokens: Tensor
    scores: Tensor | None


@dataclass
class Readout:
    scorings: list[Scoring] = field(default_factory=list)
    fresh_scores: list[Tensor] = field(default_factory=list)  # the missing ones, in order
    scored_rows: int = 0
    drawings: list[Drawing] = field(default_factory=list)
    drawn: Tensor | None = None  # every token, on the device, fit to be embedded


class Reader:
    def __init__(self, decoder: Decoder, hidden: HiddenPages) -> None:
        self._decoder, self._hidden = decoder, hidden
        self._ops, self._device = decoder.ops, decoder.ops.device

    def launch(self, running: list[Sequence], forward: Forward) -> Readout:
        """Every step before the one of `forward` must have landed."""
        readout = Readout()
        self._score_prompts(running, readout)
        scored_to = {scoring.span.sequence: scoring.span.end for scoring in readout.scorings}
        ready = [
            sequence
            for sequence in running
            if not (sequence.unplanned or sequence.finish_reason)
            and scored_to.get(sequence, sequence.unscored.start) >= sequence.unscored.stop
        ]
        compiling = {s: s.constraint.compiled for s in ready if s.constraint and not s.generated}
        if compiling and len(compiling) == len(running) and not forward.spans:
            wait(compiling.values(), GRAMMAR_WAIT_SECONDS, FIRST_COMPLETED)  # or steps would spin
        ready = [s for s in ready if s not in compiling or compiling[s].done()]
        if ready:
            self._draw(ready, forward, readout)
        return readout

    def land(self, readout: Readout) -> dict[Sequence, Run]:
        """Hand out the prompts' scores, and return the draws that still count."""
        fresh = _as_scores(torch.cat(readout.fresh_scores)) if readout.fresh_scores else None
        for (sequence, lease, start, end, *_), scores, missing in readout.scorings:
            if fresh is not None:
                scores[missing], fresh = fresh[: len(missing)], fresh[len(missing) :]
            if lease.released:
                continue
            if sequence.request.cache_write and len(missing):
                slots = np.array(self._hidden.slots(lease.pages, start, end))
                self._hidden.scores[slots[missing]] = scores[missing]
            sequence.prompt_scores += _listed(scores, sequence.request.prompt_logprobs or 0)

        runs: dict[Sequence, Run] = {}
        for sequences, tokens, words in readout.drawings:
            for row, (sequence, token) in enumerate(zip(sequences, tokens.tolist(), strict=True)):
                if sequence.drawing is None:  # its run is over; or it was released
                    continue
                run, score = runs.setdefault(sequence, []), None
                if words is not None and sequence.request.logprobs is not None:
                    (score,) = _listed(_as_scores(words[row]), sequence.request.logprobs)
                if sequence.drafted[len(run) : len(run) + 1] != [token]:
                    sequence.drawing = None
                run.append((token, score))
        return runs

    def _score_prompts(self, running: list[Sequence], readout: Readout) -> None:
        """Scoring has a budget of rows too, so that a long cached prompt stalls no stream."""
        sources: list[int] = []  # the slot before each token to score
        tokens: list[int] = []
        for sequence in running:
            lease, wanted = sequence.lease, sequence.unscored
            start, end = wanted.start, min(wanted.stop, lease.served)
            if start >= end:
                continue
            slots = np.array(self._hidden.slots(lease.pages, start - 1, end))
            scores = self._hidden.scores[slots[1:]]
            missing = np.flatnonzero(scores["rank"] == 0)
            if len(missing) > (room := self._decoder.batch.max_rows - len(tokens)):
                scores, missing = scores[: missing[room]], missing[:room]
            span = Span(sequence, lease, start, start + len(scores))
            readout.scorings.append(Scoring(span, scores, missing))
            sources += slots[missing].tolist()
            tokens += (sequence.tokens[start + index] for index in missing)
        readout.scored_rows = len(tokens)
        for at in range(0, len(tokens), self._ops.logit_rows):
            part = slice(at, at + self._ops.logit_rows)
            logits = self._decoder.logits(self._stored(sources[part]))
            words = self._ops.score(logits, self._device.upload(indices(tokens[part])))
            readout.fresh_scores.append(self._device.download(words))

    def _draw(self, ready: list[Sequence], forward: Forward, readout: Readout) -> None:
        ready, states = self._final_states(ready, forward)
        owners: list[Sequence] = []
        draws: list[Draw] = []
        masks: dict[int, NDArray[np.uint8]] = {}  # by row
        for sequence in ready:
            sequence.drawing = len(draws)
            if sequence.constraint:
                masks |= enumerate(sequence.constraint.masks(sequence.drafted), len(draws))
            draws += sequence.sampler.draws(sequence.drafted)
            owners += [sequence] * (len(draws) - len(owners))
        drawn, download = [], self._device.download
        for at in range(0, len(draws), self._ops.logit_rows):
            part = slice(at, at + self._ops.logit_rows)
            logits = self._decoder.logits(states[part])
            own = {row - at: masks[row] for row in range(at, at + len(logits)) if row in masks}
            tokens = self._ops.sample(self._masked(logits, own) if own else logits, draws[part])
            drawn.append(tokens.clamp(min=0))  # NO_TOKEN must index nothing before it is noticed
            scores = None
            if any(sequence.request.logprobs is not None for sequence in owners[part]):
                scores = download(self._ops.score(logits, drawn[-1]))
            readout.drawings.append(Drawing(owners[part], download(tokens), scores))
        readout.drawn = torch.cat(drawn)

    def _masked(self, logits: Tensor, masks: dict[int, NDArray[np.uint8]]) -> Tensor:
        """A copy, since logprobs are the model's own."""
        allowed = np.full((len(logits), -(-logits.shape[1] // 8)), 255, np.uint8)
        allowed[list(masks)] = list(masks.values())
        # Each byte of a mask picks its 8 terms, so that only the bits go to the device.
        entries = self._device.upload(torch.from_numpy(allowed)).flatten().int()
        terms = self._mask_terms.index_select(0, entries).view(len(logits), -1)
        out = self._masked_logits[: len(logits)]
        return torch.add(logits, terms[:, : logits.shape[1]], out=out)

    @cached_property
    def _mask_terms(self) -> Tensor:
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
        return self._ops.constant(torch.from_numpy(np.where(bits, 0, -np.inf)))

    @cached_property
    def _masked_logits(self) -> Tensor:
        return self._ops.buffer(self._ops.logit_rows, self._decoder.spec.vocab_size, torch.float32)

    def _final_states(
        self, ready: list[Sequence], forward: Forward
    ) -> tuple[list[Sequence], Tensor]:
        """The sequences in a new order, and the states of each one's last token and drafts."""
        last_rows, row = {}, 0
        for span in forward.spans:
            row += span.end - span.start
            last_rows[span.sequence] = range(row - 1 - span.drafts, row)
        computed = [sequence for sequence in ready if sequence in last_rows]
        cached = [sequence for sequence in ready if sequence not in last_rows]
        parts, stored = [], []
        if forward.final is not None and computed:
            rows = indices([row for sequence in computed for row in last_rows[sequence]])
            parts.append(forward.final.index_select(0, self._device.upload(rows)))
        for sequence in cached:
            length = len(sequence.tokens)
            (slot,) = self._hidden.slots(sequence.lease.pages, length - 1, length)
            stored.append(self._hidden.final[slot, None])
            if sequence.draft and sequence.draft.states is not None:
                stored.append(sequence.draft.states)
        if stored:
            parts.append(self._device.upload(torch.cat(stored)))
        return computed + cached, torch.cat(parts)

    def _stored(self, slots: list[int]) -> Tensor:
        return self._device.upload(self._hidden.final.index_select(0, indices(slots)))


def _as_scores(words: Tensor) -> Scores:
    return words.numpy().reshape(-1).view(SCORE)


def _listed(scores: Scores, top: int) -> list[Score]:
    columns = (
        scores["logprob"],
        scores["rank"],
        scores["top_ids"][:, :top],
        scores["top_logprobs"][:, :top],
    )
    return list(map(Score, *(column.tolist() for column in columns)))
