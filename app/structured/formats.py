"""How each family of models spells its tool calls and its reasoning."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

NAME, ID = "\0name", "\0id"  # stand for a call's own, in the text of a format
SHORT_ID = "[A-Za-z0-9]{9}"
MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class WrittenCall(NamedTuple):
    name: str
    arguments: str
    id: str


@dataclass(frozen=True)
class CallFormat:
    """Calls are: opener, lead, then `head arguments tail` with separators between, then closer."""

    heads: tuple[str, ...]  # the template's, then others that its models write
    tail: str = ""
    opener: str = ""  # with none, a call is known by its head, and must start a message
    lead: str = ""
    separator: str | None = None  # with none, a message has one call
    closer: str = ""
    around_text: tuple[str, str] = ("", "")  # if there is any before the calls

    @property
    def has_ids(self) -> bool:
        """Mistral's do, and its templates take only a SHORT_ID."""
        return ID in self.heads[0] + self.tail

    def opening(self, call: WrittenCall) -> str:
        """What comes before the first call's arguments."""
        return self.opener + self.lead + _filled(self.heads[0], call)

    def preface(self, text: str) -> str:
        return text and text.join(self.around_text)

    def write(self, calls: Sequence[WrittenCall]) -> str:
        each = (_filled(self.heads[0], c) + c.arguments + _filled(self.tail, c) for c in calls)
        return self.opener + self.lead + (self.separator or "").join(each) + self.closer


def _filled(text: str, call: WrittenCall) -> str:
    return text.replace(NAME, call.name).replace(ID, call.id)


def short_id(seed: str) -> str:
    return seed if re.fullmatch(SHORT_ID, seed) else hashlib.sha256(seed.encode()).hexdigest()[:9]


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    after: str  # the closer
    answer: str = ""  # comes before a reply's text, with or without reasoning


THINK = ReasoningFormat("<think>", "</think>", "\n\n")
CHANNELS = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
)

_JSON_HEAD = f'{{"name": "{NAME}", "arguments": '
_LLAMA_HEAD = f'{{"name": "{NAME}", "parameters": '
HERMES = CallFormat(
    (f"\n{_JSON_HEAD}",),
    "}\n</tool_call>",
    "<tool_call>",
    separator="\n<tool_call>",
    around_text=("", "\n"),
)
LLAMA = CallFormat(
    (_LLAMA_HEAD, f"<|python_tag|>{_LLAMA_HEAD}", f'{{"type": "function", {_LLAMA_HEAD[1:]}'), "}"
)
MISTRAL = CallFormat((_JSON_HEAD,), f', "id": "{ID}"}}', "[TOOL_CALLS]", "[", ", ", "]")
MISTRAL_ARGS = CallFormat((f"{NAME}[ARGS]",), opener="[TOOL_CALLS]", separator="[TOOL_CALLS]")
HARMONY = CallFormat(
    tuple(
        f"{header} {kind}json<|message|>"
        for header in (
            f" to=functions.{NAME}<|channel|>commentary",
            f"<|channel|>commentary to=functions.{NAME}",
        )
        for kind in ("", "<|constrain|>")
    ),
    around_text=("<|channel|>commentary<|message|>", CHANNELS.closer + CHANNELS.after),
)
KNOWN = (
    HERMES,
    replace(HERMES, heads=(_JSON_HEAD,), tail="}</tool_call>"),
    LLAMA,
    MISTRAL,
    replace(MISTRAL, lead=" ["),
    MISTRAL_ARGS,
    replace(MISTRAL_ARGS, heads=(f"{NAME}[CALL_ID]{ID}[ARGS]",)),
    HARMONY,
)
GENERIC = HERMES  # for a template that has none of those


def marker_names(calls: CallFormat, reasoning: ReasoningFormat | None) -> list[str]:
    texts = [calls.opener, *calls.heads, calls.tail, *calls.around_text]
    texts += vars(reasoning).values() if reasoning else ()
    return sorted(set(MARKER.findall(" ".join(texts))))
