"""A remembered request, as the API shows it."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from kvlens.app.insight.history import PromptRecord, Record, Status, Timings
from kvlens.app.vocabulary import Vocabulary
from kvlens.cache.misses import Miss
from kvlens.cache.shapes import Shape

# Tokens shown before and after the point where the hit ends.
BRIEF, LONG = (12, 24), (1000, 1000)
LONG_PROMPTS = 8  # the first of a batch get long excerpts


@dataclass
class Excerpt(Shape):
    """The prompt around the point where its hit ends."""

    cached: str
    computed: str
    omitted_before: int
    """Tokens, as is `omitted_after`."""
    omitted_after: int


@dataclass
class PromptView(Shape):
    index: int
    prompt_tokens: int
    cached_tokens: int | None
    """Null until it starts."""
    miss: Miss | None
    excerpt: Excerpt | None
    """Null if its text is not kept: it is too old, was deleted, or had `cache_write: false`."""


@dataclass
class RequestView(Shape):
    id: str
    """The response's."""
    request_id: str
    """From `X-Request-Id`."""
    route: str
    prompt_cache_key: str | None
    created_at: float
    status: Status
    prompt_count: int
    prompt_tokens: int
    """Over all its prompts, as are the next two."""
    cached_tokens: int
    completion_tokens: int
    tier: str | None
    """The lower tier that gave most of what it loaded; or else `device`, or null with no hit."""
    loaded_tokens: dict[str, int]
    """Those of `cached_tokens` that came from each lower tier."""
    timings: Timings
    miss: Miss | None
    """Null for a full hit. Of a batch's prompts, it and `excerpt` are of the one that lost most."""
    excerpt: Excerpt | None


@dataclass
class RequestDetail(RequestView):
    prompts: list[PromptView]


@dataclass
class RequestPage(Shape):
    data: list[RequestView]
    """Newest first."""
    has_more: bool
    object: Literal["list"] = "list"


def summary(vocabulary: Vocabulary, record: Record) -> RequestView:
    worst = record.prompts[record.worst]
    cached = sum(prompt.cached_tokens or 0 for prompt in record.prompts)
    loaded = sum(
        (Counter(prompt.loaded) for prompt in record.prompts if prompt.loaded), Counter[str]()
    )
    return RequestView(
        id=record.id,
        request_id=record.request_id,
        route=record.route,
        prompt_cache_key=record.prompt_cache_key,
        created_at=record.created_at,
        status=record.status,
        prompt_count=len(record.prompts),
        prompt_tokens=sum(prompt.tokens for prompt in record.prompts),
        cached_tokens=cached,
        completion_tokens=record.completion_tokens,
        tier=max(loaded, key=loaded.__getitem__, default="device" if cached else None),
        loaded_tokens=dict(loaded),
        timings=record.timings,
        miss=worst.miss,
        excerpt=_excerpt(vocabulary, worst, *BRIEF),
    )


def detail(vocabulary: Vocabulary, record: Record) -> RequestDetail:
    prompts = [
        PromptView(
            index,
            prompt.tokens,
            prompt.cached_tokens,
            prompt.miss,
            _excerpt(vocabulary, prompt, *(LONG if index < LONG_PROMPTS else BRIEF)),
        )
        for index, prompt in enumerate(record.prompts)
    ]
    return RequestDetail(**vars(summary(vocabulary, record)), prompts=prompts)


def _excerpt(
    vocabulary: Vocabulary, prompt: PromptRecord, before: int, after: int
) -> Excerpt | None:
    if prompt.leaf is None or prompt.leaf.parent is None or prompt.cached_tokens is None:
        return None
    hit = prompt.cached_tokens
    end = min(hit + after, prompt.tokens)
    start = max(min(hit - before, end - before - after), 0)
    tokens = prompt.leaf.read(start, end).tolist()
    texts = vocabulary.texts([tokens[: hit - start], tokens[hit - start :]])
    return Excerpt(texts[0], texts[1], start, prompt.tokens - end)
