"""Counts since the start: for the server, each tenant, and each namespace."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from kvlens.cache.hashing import Namespace
from kvlens.cache.misses import Reason
from kvlens.cache.shapes import Shape

SALTS = 4096  # of one tenant, whose totals are kept


@dataclass
class MissCount(Shape):
    prompts: int = 0
    tokens_lost: int = 0
    """The sum of `recoverable_tokens`."""


@dataclass
class Totals(Shape):
    """A request counts once it finishes, or as far as its `usage` has been streamed."""

    requests: int = 0
    queried_tokens: int = 0
    """The sum of `usage.prompt_tokens`."""
    hit_tokens: int = 0
    """The sum of `usage.prompt_tokens_details.cached_tokens`."""
    loaded_tokens: dict[str, int] = field(default_factory=dict)
    """Those of `hit_tokens` that came from each lower tier."""
    misses: dict[Reason, MissCount] = field(default_factory=dict)
    """Of every prompt that started, even if it was then aborted."""

    @property
    def resident_tokens(self) -> int:
        return max(self.hit_tokens - sum(self.loaded_tokens.values()), 0)

    def add_loaded(self, loads: list[tuple[str, int]]) -> None:
        for tier, tokens in loads:
            self.loaded_tokens[tier] = self.loaded_tokens.get(tier, 0) + tokens


@dataclass
class Account:
    everything: Totals = field(default_factory=Totals)
    unsalted: Totals = field(default_factory=Totals)
    by_salt: OrderedDict[str, Totals] = field(default_factory=OrderedDict)  # last used last


class Ledger:
    def __init__(self) -> None:
        self.server = Totals()
        self.tenants: defaultdict[str | None, Account] = defaultdict(Account)

    def of(self, namespace: Namespace) -> Totals:
        account = self.tenants.get(namespace.tenant, Account())
        return account.by_salt.get(namespace.salt, Totals()) if namespace.salt else account.unsalted

    def to_update(self, namespace: Namespace) -> tuple[Totals, ...]:
        account, salt = self.tenants[namespace.tenant], namespace.salt
        if salt is not None:
            account.by_salt[salt] = account.by_salt.pop(salt, Totals())
            if len(account.by_salt) > SALTS:
                account.by_salt.popitem(last=False)
        return self.server, account.everything, self.of(namespace)
