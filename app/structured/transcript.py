"""A chat, recast so that its template shows all of it."""

import contextlib
import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kvlens.app.answers import Json
from kvlens.app.conversation import Message, Tool
from kvlens.app.errors import ApiError
from kvlens.app.structured.abilities import Abilities
from kvlens.app.structured.formats import CHANNELS, WrittenCall, short_id

SYSTEM_ROLES = "system", "developer"
GENERIC_TOOLS = """You can call these tools:
{tools}

To call a tool, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"parameter": "value"}}}}
</tool_call>
Its result will come back between <tool_response> and </tool_response>."""
GENERIC_RESULT = "<tool_response>\n{result}\n</tool_response>"
# JSON as a grammar lets a model write it: one space after a comma or colon, and few escapes.
AS_GENERATED = re.compile(r'(?:"(?:[^"\\]++|\\[^u/]|\\u00[017].)*+"|[,:] |[^\s,:"]++)*+')


def arguments_text(arguments: str | Json) -> str:
    """Spaced as templates space it. What a model could have written, or is no JSON, stays."""
    if not isinstance(arguments, str):
        return _dumps(arguments)
    if not AS_GENERATED.fullmatch(arguments):
        with contextlib.suppress(ValueError, RecursionError):
            return _dumps(json.loads(arguments))
    return arguments.strip() or "{}"


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Transcript:
    """Give `messages` and `tools` to the template, and its text to `completed`.

    The template sees stand-ins for arguments, and no text beside calls: it would spell the first
    anew, so that the cache missed, and might drop the second.
    """

    def __init__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        can: Abilities,
        marked: Callable[[Any], Any],
        thinking: bool,
    ) -> None:
        self._can, self._marked, self._thinking = can, marked, thinking
        self._stand_in = secrets.token_hex(16)
        self._calls: list[tuple[str, WrittenCall]] = []  # each with the text before it
        self._names = [tool.function.name for tool in tools]
        described = [marked(tool.model_dump(exclude_unset=True)["function"]) for tool in tools]
        self.tools = list(map(self._tool, described)) if tools and can.tools else None
        turns = [turn for group in _with_results(messages) for turn in self._turns(*group)]
        listed = "" if can.tools else "\n".join(map(_dumps, described))
        turns = self._with_system(turns, listed and GENERIC_TOOLS.format(tools=listed))
        self.messages = _without_recast(turns)

    def completed(self, text: str) -> str:
        calls = self._can.calls
        parts = re.split(rf'\{{"{self._stand_in}": (\d+)\}}', text)
        if len(parts) // 2 < len(self._calls) or not all(name in text for name in self._names):
            raise ValueError("it would leave out a tool or a call of this conversation")
        for at in range(1, len(parts), 2):
            before, call = self._calls[int(parts[at])]
            rest, opening, after = parts[at - 1].rpartition(calls.opening(call))
            parts[at - 1 : at + 1] = rest + calls.preface(before) + opening + after, call.arguments
        return "".join(parts)

    def _tool(self, function: Json) -> Json:
        if self._can.reasoning is CHANNELS:  # whose template fails without one
            function.setdefault("description", "")
        return {"type": "function", "function": function}

    def _turns(self, message: Message, results: list[list[Message]]) -> Iterator[Json]:
        can = self._can
        if message.role == "tool":
            if can.tools and can.reasoning is CHANNELS:  # it would be put down to another tool
                raise ApiError("A tool message must follow the call that it answers.", "messages")
            yield self._result(message, None)
            return
        turn = self._turn(message)
        calls = [
            WrittenCall(
                call.function.name,
                self._marked(arguments_text(call.function.arguments)),
                self._id(call.id),
            )
            for call in message.tool_calls
        ]
        if calls and not can.tools:
            turn["content"] = can.calls.preface(turn["content"]) + can.calls.write(calls)
        if not (calls and can.tools):
            yield turn
            yield from (self._result(result, None) for each in results for result in each)
            return
        # With one call to a message, each is followed by its own result.
        step = 1 if can.calls.separator is None else len(calls)
        for at in range(0, len(calls), step):
            some, text = calls[at : at + step], turn["content"]
            called = [self._called(call, "" if n else text) for n, call in enumerate(some)]
            yield turn | {"content": "", "tool_calls": called}
            turn = {"role": "assistant", "content": ""}
            for call, each in zip(some, results[at : at + step], strict=True):
                yield from (self._result(result, call.name) for result in each)

    def _turn(self, message: Message) -> Json:
        can, text, thought = self._can, self._marked(message.text), self._marked(message.thought)
        role = "system" if message.role == "developer" and not can.developer else message.role
        if role == "assistant" and can.reasoning and message.text.startswith(can.reasoning.opener):
            for marker in (can.reasoning.opener, can.reasoning.closer):  # a reply's own, inline
                text = text.replace(self._marked(marker), marker, 1)
        turn = {"role": role, "content": text}
        if message.name and can.names:
            turn["name"] = self._marked(message.name)
        elif message.name and text:
            turn["content"] = f"{self._marked(message.name)}: {text}"
        if message.tool_calls and not thought and not self._thinking:
            thought = "\n"  # so that Qwen3's writes the empty reasoning that the call came after
        if thought:
            turn |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), thought)
        return turn

    def _called(self, call: WrittenCall, before: str) -> Json:
        stand_in = {self._stand_in: len(self._calls)}
        self._calls.append((before, call))
        arguments = _dumps(stand_in) if self._can.arguments_as_text else stand_in
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _result(self, message: Message, name: str | None) -> Json:
        if not self._can.tools:
            escaped = self._marked(message.text.replace("</tool_response>", "<\\/tool_response>"))
            return _recast(GENERIC_RESULT.format(result=escaped))
        text = self._marked(message.text)
        result = {"role": "tool", "content": text, "tool_call_id": self._id(message.tool_call_id)}
        name = name or self._marked(message.name)
        return result | {"name": name} if name else result

    def _id(self, given: str | None) -> str:
        return short_id(given or "") if self._can.calls.has_ids else str(self._marked(given))

    def _with_system(self, turns: list[Json], tools: str) -> list[Json]:
        can = self._can
        count = next((n for n, t in enumerate(turns) if t["role"] not in SYSTEM_ROLES), len(turns))
        leading, rest = turns[:count], turns[count:]
        if not can.later_system:
            rest = [_recast(t["content"]) if t["role"] in SYSTEM_ROLES else t for t in rest]
        if tools:
            leading.append({"role": "system", "content": tools})
        if not leading:
            return rest
        text = "\n\n".join(turn["content"] for turn in leading)
        users = [at for at, turn in enumerate(rest) if turn["role"] == "user"]
        if not (can.system if rest else can.system_alone):
            return [_recast(text), *rest]
        if can.system_in_last_turn and len(rest) - 1 not in users:
            at = max(users, default=0)  # where the template put it before the reply
            return [*rest[:at], _recast(text), *rest[at:]]
        if self._names or not can.later_system:
            return [leading[0] | {"content": text}, *rest]
        return turns


def _with_results(messages: Sequence[Message]) -> list[tuple[Message, list[list[Message]]]]:
    """Each message, with the results of each of its calls: most formats tie them only by order."""
    groups: list[tuple[Message, list[list[Message]]]] = []
    places: dict[str | None, list[int]] = {}  # by id, which some clients repeat; the first last
    for message in messages:
        if message.role == "tool" and (left := places.get(message.tool_call_id)):
            groups[-1][1][left.pop() if len(left) > 1 else left[0]].append(message)
            continue
        groups.append((message, [[] for _ in message.tool_calls]))
        places = {}
        for at, call in reversed(list(enumerate(message.tool_calls))):
            places.setdefault(call.id, []).append(at)
    return groups


def _recast(text: str) -> Json:
    """Text for which the template has no role."""
    return {"role": "user", "content": text, "recast": True}


def _without_recast(turns: list[Json]) -> list[Json]:
    """Joins it to the user's messages beside it, since some templates make roles alternate."""
    runs: list[list[Json]] = []
    for turn in turns:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == turn["role"] == "user" and ("recast" in last or "recast" in turn):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [
        {key: value for turn in run for key, value in turn.items() if key != "recast"}
        | {"content": "\n\n".join(turn["content"] for turn in run)}
        for run in runs
    ]
