"""Drafts of what a grammar leaves no choice about, such as an object's keys."""

from kvlens.engine.sequence import Sequence
from kvlens.engine.speculation.proposer import Offer, Proposer


class Forced(Proposer):
    def offer(self, sequence: Sequence, limit: int) -> Offer | None:
        if not (sequence.constraint and sequence.generated):
            return None
        tokens = sequence.constraint.forced()[:limit]
        return Offer(self, len(sequence.tokens), len(tokens), 1, tokens) if tokens else None

    def prior(self, evidence: int) -> float:
        return 1.0
