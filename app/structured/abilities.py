"""What a chat template can write. It is tried out, since its model's name proves nothing."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kvlens.app.answers import Json
from kvlens.app.structured.formats import (
    CHANNELS,
    GENERIC,
    KNOWN,
    THINK,
    CallFormat,
    ReasoningFormat,
    WrittenCall,
)

Render = Callable[[list[Json], list[Json] | None], str]  # messages and tools; "" if it refuses

WITNESS = "zqxwitness"


@dataclass(frozen=True)
class Abilities:
    tools: bool  # in a format that is known
    calls: CallFormat
    arguments_as_text: bool
    reasoning: ReasoningFormat | None
    effort: bool
    thinking_switch: bool
    developer: bool
    system: bool
    system_alone: bool
    system_in_last_turn: bool  # Mistral's: it is lost unless a user's message is last
    later_system: bool
    names: bool


def find_abilities(source: str, render: Render) -> Abilities:
    def shows(*messages: Json) -> bool:
        return WITNESS in render(list(messages), None).lower()

    user, reply = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    system = {"role": "system", "content": WITNESS}
    found = [(calls, as_text) for as_text in (False, True) if (calls := _format(render, as_text))]
    calls, as_text = found[0] if found else (GENERIC, False)
    marks = {CHANNELS: "<|channel|>", THINK: THINK.opener}
    return Abilities(
        tools=bool(found),
        calls=calls,
        arguments_as_text=as_text,
        reasoning=next((known for known, mark in marks.items() if mark in source), None),
        effort="reasoning_effort" in source,
        thinking_switch="enable_thinking" in source,
        developer=shows(system | {"role": "developer"}, user) and "developer" in source,
        system=shows(system, user),
        system_alone=shows(system),
        system_in_last_turn=shows(system, user) and not shows(system, user, reply),
        later_system=shows(user, reply, system, user),
        names=shows(user | {"name": WITNESS}),
    )


def _format(render: Render, as_text: bool) -> CallFormat | None:
    """The one in which it writes a call, if it also shows the tool and the result."""
    schema = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
    function = {"name": "f", "description": f"{WITNESS} tool", "parameters": schema}
    calls = [WrittenCall("f", f'{{"x": {n}}}', f"abcdefgh{n}") for n in range(2)]

    def rendered(calls: list[WrittenCall]) -> str:
        def called(call: WrittenCall) -> Json:
            arguments: Any = call.arguments if as_text else json.loads(call.arguments)
            function = {"name": call.name, "arguments": arguments}
            return {"id": call.id, "type": "function", "function": function}

        messages: list[Json] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": list(map(called, calls))},
            *({"role": "tool", "content": f"{WITNESS} out", "tool_call_id": c.id} for c in calls),
        ]
        return render(messages, [{"type": "function", "function": function}])

    one = rendered(calls[:1])
    if f"{WITNESS} tool" in one and f"{WITNESS} out" in one:
        for known in KNOWN:
            if known.write(calls[:1]) in one:
                several = known.separator is None or known.write(calls) in rendered(calls)
                return known if several else replace(known, separator=None)
    return None
