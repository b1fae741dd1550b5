"""Several replicas, called at once and answering as one server."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from multiprocessing.pool import ThreadPool  # unlike an executor's, its threads end on Ctrl-C
from typing import Any, TypeVar

from kvlens.app.client import merging
from kvlens.app.client.connection import Absent, Connection
from kvlens.app.client.routes import BLOCKS, Listing, Route
from kvlens.app.client.terminal import Failure, Json

Answer = TypeVar("Answer")


class Fleet:
    """A replica that fails is noted, and not called again. A call fails only if none answers."""

    def __init__(self, replicas: list[Connection]) -> None:
        self._replicas, self.salt = replicas, replicas[0].salt
        self.failures: dict[str, str] = {}  # by URL

    @property
    def url(self) -> str:
        return ", ".join(replica.url for replica in self._working())

    def call(self, route: Route, name: str = "", **options: Json) -> Json:
        answers = self._each(lambda replica: replica.call(route, name, **options))
        return route.merge(answers) | {"replicas": self._listed(answers)}

    def page(self, listing: Listing, limit: int, after: str | None, **query: Any) -> Json:
        if listing is BLOCKS:
            # Whole listings: a replica's first page would not say which others hold a block.
            listings = self._each(lambda replica: list(replica.rows(BLOCKS, **query)))
            rows = merging.blocks(listings, query["sort"], query["order"])
        else:
            most = None if after else limit + 1
            listings = self._each(lambda r: list(islice(r.rows(listing, **query), most)))
            rows = merging.newest_first(listings)
        return merging.page(rows, listing.key, after, limit) | {"replicas": self._listed({})}

    def whole_hash(self, start: str) -> str:
        return next(iter(self._each(lambda replica: replica.whole_hash(start)).values()))

    def complaints(self) -> list[str]:
        """A line for each replica that failed."""
        return [text if url in text else f"{url}: {text}" for url, text in self.failures.items()]

    def _each(self, ask: Callable[[Connection], Answer]) -> dict[str, Answer]:
        """By URL, from those that have what is asked about."""

        def attempt(replica: Connection) -> Answer | Failure:
            try:
                return ask(replica)
            except Failure as failure:
                return failure

        replicas, answers, absent = self._working(), {}, None
        with ThreadPool(len(replicas)) as threads:
            for replica, outcome in zip(replicas, threads.map(attempt, replicas), strict=True):
                if isinstance(outcome, Absent):
                    absent = outcome
                elif isinstance(outcome, Failure):
                    self.failures[replica.url] = outcome.message
                else:
                    answers[replica.url] = outcome
        if answers:
            return answers
        if absent:
            raise absent
        if len(causes := set(self.failures.values())) == 1:  # a bad prompt, say: no replica's fault
            self.failures.clear()
            raise Failure(causes.pop())
        raise Failure("No replica answered.")

    def _working(self) -> list[Connection]:
        return [replica for replica in self._replicas if replica.url not in self.failures]

    def _listed(self, answers: dict[str, Json]) -> list[Json]:
        urls = (replica.url for replica in self._replicas)
        return [{"url": u, "error": self.failures.get(u), "answer": answers.get(u)} for u in urls]


Server = Connection | Fleet


@contextmanager
def connect(urls: Iterable[str], api_key: str | None, salt: str | None) -> Iterator[Server]:
    """Afterwards, it reports the replicas that failed, and exits with 1 if there are any."""
    replicas: dict[str, Connection] = {}
    with ExitStack() as stack:
        for url in re.findall(r"[^,\s]+", " ".join(urls)) or [""]:
            replica = Connection(url, api_key, salt)
            stack.enter_context(replica.http)
            replicas[replica.url] = replica  # one that is named twice counts once
        if len(replicas) == 1:
            yield replica
            return
        fleet = Fleet(list(replicas.values()))
        try:
            yield fleet
        finally:
            for line in fleet.complaints():
                Failure(line).show()
    if fleet.failures:
        sys.exit(1)
