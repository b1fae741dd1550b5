"""What one reply may hold. Its grammar and its parser are both made from this."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from kvlens.app.conversation import AllowedToolsChoice, NamedTool, Tool, ToolChoice
from kvlens.app.errors import ApiError
from kvlens.app.structured.formats import GENERIC, CallFormat, ReasoningFormat, short_id


class Start(Enum):
    """Where the prompt leaves off."""

    TURN = auto()
    REASONING = auto()
    ANSWER = auto()  # after any reasoning
    TEXT = auto()  # in a message that is continued


@dataclass(frozen=True)
class ReplyPlan:
    formed: bool = False  # its text has a format
    calls: CallFormat = GENERIC
    reasoning: ReasoningFormat | None = None
    start: Start = Start.TURN
    tools: Sequence[Tool] = ()
    allowed: Sequence[str] = ()
    required: bool = False
    most_calls: int = 0
    seed: str = ""  # of the prompt

    def call_id(self, index: int) -> str:
        """An id that the model must write follows from the prompt, so that replies repeat."""
        if self.calls.has_ids:
            return short_id(f"{self.seed} {index}")
        return f"call_{secrets.token_hex(12)}"


def chosen_tools(choice: ToolChoice, tools: Sequence[Tool]) -> tuple[list[str], bool]:
    """The tools that may be called, and whether one must be."""
    names = [tool.function.name for tool in tools]
    if isinstance(choice, NamedTool):
        chosen, required = [choice.function.name], True
    elif isinstance(choice, AllowedToolsChoice):
        chosen = [tool.function.name for tool in choice.allowed_tools.tools]
        required = choice.allowed_tools.mode == "required"
    else:
        chosen, required = [] if choice == "none" else names, choice == "required"
    if unknown := set(chosen).difference(names):
        raise ApiError(f"tool_choice names {min(unknown)}, which is not in tools.", "tool_choice")
    if required and not chosen:
        raise ApiError("tool_choice requires a call, but there is no tool to call.", "tool_choice")
    return chosen, required
