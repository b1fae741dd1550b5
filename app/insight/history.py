"""Recent requests, and the causes of their misses."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import median_low
from typing import Literal

from kvlens.cache.hashing import Namespace
from kvlens.cache.misses import Cause, Miss, Reason
from kvlens.cache.shapes import Shape
from kvlens.cache.trail import Node

RECENT_PROMPTS = 10_000
Status = Literal["running", "finished", "aborted", "failed"]


@dataclass
class Timings(Shape):
    """In seconds. Each is null until it is known."""

    queued: float | None = None
    """Waiting in the engine's queue, or for another request to compute a common prefix."""
    first_token: float | None = None
    """From arrival to the first output."""
    total: float | None = None


@dataclass(slots=True)
class PromptRecord:
    tokens: int
    cached_tokens: int | None = None  # None until it starts
    loaded: dict[str, int] = field(default_factory=dict)  # of those, by lower tier
    miss: Miss | None = None
    role: str | None = None  # of the message that diverged
    leaf: Node | None = None  # where the trail has its tokens, and then its reply's

    @property
    def outcome(self) -> str | None:
        return self.miss.reason if self.miss else None if self.cached_tokens is None else "hit"


@dataclass(slots=True)
class Record:
    id: str
    request_id: str
    namespace: Namespace
    route: str
    prompt_cache_key: str | None
    created_at: float
    prompts: list[PromptRecord]
    completion_tokens: int = 0
    status: Status = "running"
    timings: Timings = field(default_factory=Timings)
    worst: int = 0  # the prompt that lost most
    uncounted: list[tuple[str, int]] = field(default_factory=list)  # loads not yet in the totals


@dataclass
class MissCause(Shape):
    reason: Reason
    cause: Cause | None
    role: str | None
    """Of the message that diverged, in a chat."""
    prompts: int
    tokens_lost: int
    """The sum of `recoverable_tokens`."""
    missed_tokens: int
    """All that these prompts computed, recoverable or not."""
    example: Miss
    """The latest of those that lost the median number of tokens."""
    example_id: str
    """Its request."""


class History:
    def __init__(self) -> None:
        self._records: deque[Record] = deque()
        self._prompts = 0

    def add(self, record: Record) -> None:
        self._records.append(record)
        self._prompts += len(record.prompts)
        while self._prompts > RECENT_PROMPTS:
            self._prompts -= len(self._records.popleft().prompts)

    def newest_first(self, namespace: Namespace, since: float = 0) -> Iterator[Record]:
        tenant, salt = namespace.tenant, namespace.salt  # faster than comparing it whole
        for record in reversed(self._records):
            if record.created_at < since:
                return
            if record.namespace.salt == salt and record.namespace.tenant == tenant:
                yield record

    def find(self, namespace: Namespace, id: str) -> Record | None:
        records = self.newest_first(namespace)
        return next((record for record in records if id in (record.id, record.request_id)), None)

    def through(self, namespace: Namespace, node: Node) -> Iterator[Record]:
        """The requests with a sequence that goes through a node of the trail."""
        leads_there = {node: True}

        def passes(step: Node | None) -> bool:
            path = []
            while step is not None and step not in leads_there and step.start > node.start:
                path.append(step)
                step = step.parent
            answer = step is not None and leads_there.get(step, False)
            leads_there.update(dict.fromkeys(path, answer))
            return answer

        records = self.newest_first(namespace)
        return (record for record in records if any(passes(p.leaf) for p in record.prompts))

    def causes(self, namespace: Namespace, since: float) -> list[MissCause]:
        # [(tokens lost, tokens missed, miss, its request)], by what tells one cause from another
        found: dict[tuple[Reason, Cause | None, str | None], list[tuple[int, int, Miss, str]]]
        found = defaultdict(list)
        for record in self.newest_first(namespace, since):
            for prompt in record.prompts:
                if miss := prompt.miss:
                    case = miss.recoverable_tokens, prompt.tokens - miss.position, miss, record.id
                    found[miss.reason, miss.cause, prompt.role].append(case)
        causes = []
        for key, cases in found.items():
            lost, missed = [case[0] for case in cases], [case[1] for case in cases]
            _, _, miss, id = cases[lost.index(median_low(lost))]
            causes.append(MissCause(*key, len(cases), sum(lost), sum(missed), miss, id))
        return sorted(causes, key=lambda cause: (-cause.tokens_lost, -cause.missed_tokens))

    def forget_quotes(self, among: Callable[[Namespace], bool]) -> None:
        for record in self._records:
            for prompt in record.prompts if among(record.namespace) else ():
                if prompt.miss and prompt.miss.cause:
                    prompt.miss = prompt.miss.without_quotes()
