"""The parts of a chat's body: messages, tools, and calls of them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, Field, ValidationInfo, field_validator

from kvlens.app import limits
from kvlens.app.body import Body, expected

# A name stands unquoted in some models' calls, so it has nothing that could end it.
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Named(Body):
    name: ToolName


class Function(Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


def _named_once(tools: list[Tool]) -> list[Tool]:
    names = [tool.function.name for tool in tools]
    if repeated := [name for at, name in enumerate(names) if name in names[:at]]:
        raise ValueError(f"Two tools are named {repeated[0]}")
    return tools


Tools = Annotated[
    list[Tool], Field(max_length=limits.TOOLS, fail_fast=True), AfterValidator(_named_once)
]


class NamedTool(Body):
    type: Literal["function"]
    function: Named


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(max_length=limits.TOOLS, fail_fast=True)]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice,
    expected('"none", "auto", "required", or an object of type function or allowed_tools'),
]


class FunctionCall(Named):
    arguments: Annotated[str | dict[str, Any], expected("a JSON object, as valid Unicode text")] = (
        ""
    )


class ToolCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class TextPart(Body):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Content = Annotated[
    str | Annotated[list[TextPart], Field(fail_fast=True)],
    expected("valid Unicode text, or a list of parts of type text"),
]


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = Field(default=None, validate_default=True)
    name: str | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = Field(default="", description="Another name for reasoning.")
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = Field(default=[])
    tool_call_id: str | None = Field(default=None, validate_default=True)

    @property
    def text(self) -> str:
        content = self.content or self.refusal
        return content if isinstance(content, str) else "\n".join(part.text for part in content)

    @property
    def thought(self) -> str:
        return self.reasoning or self.reasoning_content

    @field_validator("content", "tool_call_id")
    @classmethod
    def _given_if_needed(cls, value: Any, info: ValidationInfo) -> Any:
        role = info.data.get("role")
        needed = role != "assistant" if info.field_name == "content" else role == "tool"
        if needed and value is None:
            raise ValueError(f"A {role} message needs it")
        return value

    @field_validator("refusal", "reasoning", "reasoning_content", "tool_calls")
    @classmethod
    def _only_an_assistants(cls, value: Any, info: ValidationInfo) -> Any:
        if value and info.data.get("role") != "assistant":
            raise ValueError("Only an assistant's message may have it")
        return value


Messages = Annotated[list[Message], Field(min_length=1, fail_fast=True)]
