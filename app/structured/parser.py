"""Reads a reply, as it comes, into reasoning, content and tool calls.

A state decides only what more text could not change, so the result is the same however the
reply is cut. What is held back at the end comes out as content, unless it is only markup.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvlens.app.answers import Json
from kvlens.app.structured.formats import CHANNELS, ID, NAME, SHORT_ID, THINK
from kvlens.app.structured.markers import Markers
from kvlens.app.structured.plan import ReplyPlan, Start

State = Callable[[], "State | None"]  # returns the next, or None until there is more text

JSON_SYNTAX = re.compile(r'\\.?|["{}]', re.DOTALL)
HEADER_STARTS = "<|channel|>", "<|start|>", " to="


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[Json] = field(default_factory=list)  # as in a chunk: a call's first has its name


class ReplySyntax:
    """A plan's patterns, made once for all of its choices."""

    def __init__(self, plan: ReplyPlan, markers: Markers) -> None:
        self.plan, self.markers, self.signed, calls = plan, markers, markers.signed, plan.calls
        self.names = frozenset(plan.allowed)
        heads = "|".join(re.escape(self.signed(head)) for head in calls.heads)
        head = f"(?:{heads})(?={{)".replace(NAME, r"([\w.:/-]+)").replace(ID, f"({SHORT_ID})")
        gap, opener = calls.around_text[1] if calls.opener else "", self.signed(calls.opener)
        self.first = re.compile(f"(?:{re.escape(gap)})?{re.escape(opener + calls.lead)}{head}")
        self.again = re.compile(re.escape(self.signed(calls.separator or "")) + head)
        # A format's text may hold anything, so there a call can only come in its place.
        anywhere = opener and self.names and not plan.formed
        self.openers = (gap + opener, opener) if anywhere else ()
        starts = [opener] if opener else map(self.signed, calls.heads)
        self.starts = {start.replace(NAME, name) for start in starts for name in self.names}


class ReplyParser:
    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax, self._plan, self._signed = syntax, syntax.plan, syntax.signed
        self._text, self._final, self._delta = "", False, Delta()
        self._ids: list[str] = []
        self._depth, self._in_string = 0, False
        self._said: set[str] = set()  # the channels that have had a message
        self.reasoned = self.reasoning = self._plan.start is Start.REASONING  # ever, and now
        states = {Start.REASONING: self._thought, Start.ANSWER: self._answer}
        self._state: State = states.get(self._plan.start, self._content)
        if self._plan.start is Start.TURN:
            self._state = self._header if self._plan.reasoning is CHANNELS else self._turn

    @property
    def called(self) -> bool:
        """Whether there are calls, and all of their arguments."""
        return bool(self._ids) and not self._depth

    def add(self, text: str, final: bool) -> Delta:
        self._text, self._final, self._delta = self._text + text, final, Delta()
        while state := self._state():
            self._state = state
        if final:
            self._delta.content += self._take(len(self._text))
        return self._delta

    def _turn(self) -> State | None:
        if self._plan.reasoning is None:
            return self._answer
        opener = self._signed(THINK.opener)
        if not (found := self._starts([f"{opener}\n", opener])):
            return None if found is None else self._answer
        self._take(len(found))
        self.reasoned = self.reasoning = True
        return self._thought

    def _thought(self) -> State | None:
        closer = self._signed(THINK.closer)
        text, found = self._until([f"\n{closer}", closer])
        self._delta.reasoning += text
        if not found:
            return None
        self._take(len(found))
        self.reasoning = False
        return self._after_thought

    def _after_thought(self) -> State | None:
        if (found := self._starts([THINK.after, "\n"])) is None:
            return None
        self._take(len(found))
        return self._answer

    def _header(self) -> State | None:
        """Harmony's: it says where its message goes."""
        if not (found := self._starts(list(map(self._signed, HEADER_STARTS)))):
            return None if found is None else self._content
        header, end, _ = self._text.partition(self._signed("<|message|>"))
        if not (end or self._final):
            return None
        if "to=" in header:
            start = self._signed(CHANNELS.after)
            self._take(len(start) * header.startswith(start))
            return partial(self._call, self._syntax.first)
        self._take(len(header + end))
        if not end:
            return None
        self.reasoning = "analysis" in header
        self.reasoned |= self.reasoning
        if "final" in header and self._plan.calls.opener:
            return self._answer
        channel = "reasoning" if self.reasoning else "content"
        self._text = "\n" * (channel in self._said) + self._text
        self._said.add(channel)
        return self._message

    def _message(self) -> State | None:
        text, found = self._until([self._signed(CHANNELS.closer)])
        if self.reasoning:
            self._delta.reasoning += text
        else:
            self._delta.content += text
        if not found:
            return None
        self._take(len(found))
        self.reasoning = False
        return self._header

    def _answer(self) -> State | None:
        if (found := self._starts(list(self._syntax.starts))) is None:
            return None
        return partial(self._call, self._syntax.first) if found else self._content

    def _content(self) -> State | None:
        text, found = self._until(self._syntax.openers)
        self._delta.content += text
        return partial(self._call, self._syntax.first) if found else None

    def _call(self, pattern: re.Pattern[str]) -> State | None:
        if not (head := pattern.match(self._text)):
            return None
        name, *written_id = filter(None, head.groups())
        if name not in self._syntax.names:
            return None
        self._take(head.end())
        index = len(self._ids)
        self._ids += written_id or [self._plan.call_id(index)]
        function = {"name": name, "arguments": ""}
        call = {"index": index, "id": self._ids[-1], "type": "function", "function": function}
        self._delta.calls.append(call)
        return self._arguments

    def _arguments(self) -> State | None:
        end = len(self._text)
        for found in JSON_SYNTAX.finditer(self._text):
            if found[0] == "\\" and not self._final:  # what it escapes is still to come
                end = found.start()
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif found[0] in "{}" and not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    end = found.end()
                    break
        calls = self._delta.calls
        if end and not calls:
            calls.append({"index": len(self._ids) - 1, "function": {"arguments": ""}})
        if end:
            calls[-1]["function"]["arguments"] += self._take(end)
        return None if self._depth else self._tail

    def _tail(self) -> State | None:
        tail = self._signed(self._plan.calls.tail).replace(ID, self._ids[-1])
        if self._text.startswith(tail):
            self._take(len(tail))
            return self._after_call
        if self._final and tail.startswith(self._text):
            self._text = ""
        return None

    def _after_call(self) -> State | None:
        if self._final and self._text == self._plan.calls.closer:
            self._text = ""
        return self._call(self._syntax.again)

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _starts(self, options: Sequence[str]) -> str | None:
        """The first that the text starts with; "" for none of them; None if it is too soon."""
        for option in options:
            if self._text.startswith(option):
                return option
            if not self._final and option.startswith(self._text):
                return None
        return ""

    def _until(self, ends: Sequence[str]) -> tuple[str, str]:
        """Takes what is certain to come before any of them. Also gives the one that came."""
        text = self._text
        if found := [(at, end) for end in ends if (at := text.find(end)) >= 0]:
            at, end = min(found)
            return self._take(at), end
        longest = 0 if self._final else max(map(len, ends), default=0)
        for at in range(max(len(text) - longest, 0), len(text)):
            if any(end.startswith(text[at:]) for end in ends):
                return self._take(at), ""
        return self._take(len(text)), ""
