"""What a source of drafts provides. None can change the output: the verifier sees to that."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from kvlens.cache.hashing import Namespace
from kvlens.engine.sequence import Draft, Sequence


@dataclass(slots=True)
class Offer:
    """Tokens that may come next. Making one costs next to nothing."""

    proposer: "Proposer"
    position: int  # of the first
    length: int
    evidence: int  # for how many tokens the source has agreed with the sequence
    tokens: list[int]  # empty until they are drafted, if a model must run for them


class Order(NamedTuple):
    sequence: Sequence
    offer: Offer
    length: int  # how many of its tokens are wanted
    least_chance: float  # of its being accepted, at which a token is still worth drafting


class Proposer(ABC):
    step_share = 0.0  # what drafting a token for each sequence costs, as a share of a step
    reach = 0  # tokens past those that pay on average, which it drafts only where it is sure
    has_states = False  # whether its drafts come with their hidden states

    @abstractmethod
    def offer(self, sequence: Sequence, limit: int) -> Offer | None:
        """At most `limit` tokens."""

    def prior(self, evidence: int) -> float:
        """The chance that a token is accepted, until that has been measured."""
        return evidence / (evidence + 3)

    def draft(self, orders: list[Order]) -> list[Draft]:
        return [Draft(offer.tokens[:length]) for _, offer, length, _ in orders]

    def note_reply(self, sequence: Sequence) -> None:  # noqa: B027 (optional)
        """It has finished, and may be remembered."""

    def forget(self, namespace: Namespace | None) -> None:  # noqa: B027 (optional)
        """Drop what is remembered of one namespace, or of all."""
