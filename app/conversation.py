"""The parts of a chat's body: messages, tools, and calls of them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, Field, model_validator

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


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        Annotated[
            str | Annotated[list[TextPart], Field(fail_fast=True)],
            expected("valid Unicode text, or a list of parts of type text"),
        ]
        | None
    ) = None
    name: str | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = Field(default="", description="Another name for reasoning.")
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = Field(default=[])
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        content = self.content or self.refusal
        return content if isinstance(content, str) else "\n".join(part.text for part in content)

    @property
    def thought(self) -> str:
        return self.reasoning or self.reasoning_content

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.thought or self.refusal):
            raise ValueError("Only an assistant's message has tool_calls, reasoning or a refusal")
        if self.role != "assistant" and self.content is None:
            raise ValueError(f"A {self.role} message needs content")
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("A tool message needs a tool_call_id")
        return self


Messages = Annotated[list[Message], Field(min_length=1, fail_fast=True)]
