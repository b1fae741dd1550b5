"""The body of /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from kvlens.app import limits
from kvlens.app.body import Body, expected, unsupported
from kvlens.app.conversation import Function, Named, ReasoningEffort, ToolName
from kvlens.app.output_formats import JsonSchema
from kvlens.app.schemas import Count, TopCount
from kvlens.app.translation import Refused, RefusingBody

STATELESS = "This server stores no responses: send the whole conversation as input."
NEEDED = {  # by each type of item
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}
TEXT_TYPES = "input_text", "output_text", "refusal", "reasoning_text", "summary_text"


def _one_of(kinds: tuple[str, ...], param: str, advice: str) -> BeforeValidator:
    """Refuses any other type by its name."""

    def validate(kind: Any) -> Any:
        if isinstance(kind, str) and kind not in kinds:
            raise unsupported(param, STATELESS if kind == "item_reference" else advice, kind)
        return kind

    return BeforeValidator(validate)


def _or_text(member: Any, field: str, **fields: str) -> BeforeValidator:
    """Text stands for a list of one. A union would blur which member of a list is at fault."""

    def validate(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        value.encode()  # a lone surrogate is blamed on the field that the caller gave
        return [{field: value, **fields}]

    return BeforeValidator(validate, json_schema_input_type=str | list[member])


class Part(Body):
    type: Annotated[
        Literal["input_text", "output_text", "refusal", "reasoning_text", "summary_text"],
        _one_of(TEXT_TYPES, "input", "Content must be input_text or output_text."),
    ]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Parts = Annotated[list[Part], Field(fail_fast=True), _or_text(Part, "text", type="input_text")]


class Item(Body):
    type: Annotated[
        Literal["message", "function_call", "function_call_output", "reasoning"],
        _one_of(tuple(NEEDED), "input", f"The types of item are {', '.join(NEEDED)}."),
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field(default=[])
    summary: Parts = Field(default=[])
    encrypted_content: str = ""
    call_id: str | None = None
    name: ToolName | None = None
    arguments: str = ""
    output: Parts = Field(default=[])

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if missing := [name for name in NEEDED[self.type] if name not in self.model_fields_set]:
            raise ValueError(f"An item of type {self.type} needs {' and '.join(missing)}")
        if self.encrypted_content and not self.content:
            raise ValueError("encrypted_content cannot be read here; send reasoning as content")
        return self


FunctionType = Annotated[
    Literal["function"], _one_of(("function",), "tools", "Only function tools are.")
]


class FunctionTool(Function, RefusingBody):
    refused: ClassVar[Refused] = {
        "allowed_callers": (["direct"],),
        "async": (False,),
        "defer_loading": (False,),
    }

    type: FunctionType


class FunctionChoice(Named):
    type: Literal["function"]


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionChoice], Field(max_length=limits.TOOLS, fail_fast=True)]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and "schema_" not in self.model_fields_set:
            raise ValueError("A format of type json_schema needs a schema beside its type")
        return self


class Text(Body):
    format: TextFormat = TextFormat(type="text")


class Reasoning(RefusingBody):
    refused: ClassVar[Refused] = {
        "context": ("auto",),
        "experimental": ({},),
        "mode": ("standard",),
    }

    effort: ReasoningEffort | None = None


class CacheOptions(RefusingBody):
    refused: ClassVar[Refused] = {"prewarm": (False,)}
    advice: ClassVar[dict[str, str]] = {"prewarm": "Set max_output_tokens to 0."}


class ResponsesBody(RefusingBody):
    """Also takes chat's fields for sampling, stopping and caching, such as `temperature`."""

    model_config = ConfigDict(extra="allow")
    refused: ClassVar[Refused] = {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "previous_response_id": (),
        "prompt": (),
        "truncation": ("disabled",),
        # Chat's, which have another name here, or no place in the response.
        "logprobs": (False,),
        "messages": (),
        "n": (1,),
        "prompt_logprobs": (),
        "reasoning_effort": (),
        "response_format": (),
        "return_hidden_states": (False,),
        "return_token_ids": (False,),
    }
    advice: ClassVar[dict[str, str]] = {
        "conversation": STATELESS,
        "previous_response_id": STATELESS,
        "logprobs": "Put message.output_text.logprobs in include.",
        "messages": "Use input.",
        "reasoning_effort": "Use reasoning.effort.",
        "response_format": "Use text.format.",
        "truncation": "truncate_prompt_tokens cuts a prompt by tokens.",
    }

    input: Annotated[
        list[Item], Field(min_length=1, fail_fast=True), _or_text(Item, "content", role="user")
    ]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=limits.TOOLS, fail_fast=True)] = Field(
        default=[]
    )
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | FunctionChoice | AllowedFunctions,
        expected('"none", "auto", "required", or an object of type function or allowed_tools'),
    ] = "auto"
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[str], Field(fail_fast=True)] = Field(default=[])
    top_logprobs: TopCount = 0
    metadata: Annotated[dict[str, str], Field(max_length=limits.METADATA)] = Field(default={})
    prompt_cache_options: CacheOptions = CacheOptions()
    stream: bool = False
