"""How likely a drafted token is to be accepted, as measured: in its sequence, and in all."""

from collections import defaultdict
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvlens.engine.sequence import Sequence
from kvlens.engine.speculation.proposer import Offer, Proposer

OWN_MEMORY, COMMON_MEMORY = 0.9, 0.99  # what is left of earlier trials after one more
PRIOR_TRIALS = 4  # that an expectation counts for
Kind = tuple[Proposer, bool, int]  # of token: its source, whether greedy, log2 of its evidence


@dataclass(slots=True)
class Rate:
    hits: float = 0.0
    trials: float = 0.0

    def note(self, memory: float, hits: int, trials: int) -> None:
        self.hits, self.trials = self.hits * memory + hits, self.trials * memory + trials

    def given(self, expected: float) -> float:
        return (self.hits + PRIOR_TRIALS * expected) / (self.trials + PRIOR_TRIALS)


class Acceptance:
    def __init__(self) -> None:
        self._common: defaultdict[Kind, Rate] = defaultdict(Rate)
        self._own: WeakKeyDictionary[Sequence, defaultdict[Kind, Rate]] = WeakKeyDictionary()

    def chance(self, sequence: Sequence, offer: Offer, index: int) -> float:
        """Of the offer's token at `index`, if those before it are accepted."""
        own, common = self._rates(sequence, offer, index)
        return own.given(common.given(offer.proposer.prior(offer.evidence + index)))

    def score(self, sequence: Sequence, offer: Offer) -> None:
        """Learn from the tokens that followed an offer, whether or not it was taken up."""
        if not offer.tokens:  # untried: its record fades, so that it gets another try
            for rate in self._rates(sequence, offer, 0):
                rate.note(COMMON_MEMORY, 0, 0)
        actual = sequence.tokens[offer.position :]
        for index, (guess, token) in enumerate(zip(offer.tokens, actual, strict=False)):
            own, common = self._rates(sequence, offer, index)
            own.note(OWN_MEMORY, guess == token, 1)
            common.note(COMMON_MEMORY, guess == token, 1)

    def _rates(self, sequence: Sequence, offer: Offer, index: int) -> tuple[Rate, Rate]:
        greedy = not sequence.request.sampling.temperature
        kind = offer.proposer, greedy, min(offer.evidence + index, 16).bit_length()
        if (own := self._own.get(sequence)) is None:
            own = self._own[sequence] = defaultdict(Rate)
        return own[kind], self._common[kind]
