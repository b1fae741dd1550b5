"""The routes' request bodies."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvlens.app import limits
from kvlens.app.body import Body, expected
from kvlens.app.conversation import Messages, ReasoningEffort, ToolChoice, Tools
from kvlens.app.errors import ApiError
from kvlens.app.output_formats import ResponseFormat, StructuredOutputs
from kvlens.engine.request import Pooling

COMPLETION_TOKENS = 16  # OpenAI's default max_tokens

Prompts = Annotated[
    str
    | Annotated[list[int], Field(fail_fast=True)]
    | Annotated[list[str], Field(fail_fast=True)]
    | Annotated[list[Annotated[list[int], Field(fail_fast=True)]], Field(fail_fast=True)],
    expected("valid Unicode text, a list of token ids, or a list of either"),
]
Integers = Annotated[list[int], Field(fail_fast=True)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]],
    Field(max_length=limits.STOP_STRINGS),
    BeforeValidator(lambda stop: ([stop] if stop else []) if isinstance(stop, str) else stop),
]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class ModelBody(Body):
    model: str | None = None


class SaltBody(ModelBody):
    cache_salt: Annotated[str, Field(min_length=1, max_length=limits.SALT_CHARACTERS)] | None = None


class PromptBody(SaltBody):
    """Whatever decides a request's prompt tokens, and where they are cached."""

    prompt: Prompts | None = None
    messages: Messages | None = None
    tools: Tools = Field(default=[])
    reasoning_effort: ReasoningEffort | None = None
    add_special_tokens: bool | None = Field(None, description="True for prompts, false for chat.")
    add_generation_prompt: bool | None = Field(None, description="True, unless continuing.")
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = Field(
        None, description="Keep the last this many tokens; -1 keeps as many as fit."
    )
    cache_write: bool = True
    prompt_cache_key: Annotated[str, Field(max_length=limits.KEY_CHARACTERS)] | None = Field(
        None, description="A label to filter and group requests by. It does not affect hits."
    )

    @property
    def source(self) -> Literal["prompt", "messages"]:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError("Give either prompt or messages.", "prompt")
        return "prompt" if self.messages is None else "messages"

    @property
    def output_tokens(self) -> int | None:
        """How many tokens may follow the prompt; None for as many as fit."""
        return 0


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(PromptBody):
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    max_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[
        dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=limits.TOKEN_LIST)
    ] = Field(default={})
    stop: StopStrings = Field(default=[])
    stop_token_ids: Annotated[Integers, Field(max_length=limits.TOKEN_LIST)] = Field(default=[])
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    tool_choice: ToolChoice = "auto"
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_hidden_states: bool = False

    @property
    def output_tokens(self) -> int | None:
        return self.max_tokens

    @property
    def formed(self) -> bool:
        """Whether it says anything of the reply's form."""
        return self.response_format.type != "text" or bool(self.structured_outputs.model_fields_set)

    @property
    def alternatives(self) -> int | None:
        """How many to list beside each generated token; None for no logprobs."""
        return None

    @property
    def prompt_alternatives(self) -> int | None:
        return self.prompt_logprobs


class CompletionBody(GenerationBody):
    prompt: Prompts
    max_tokens: Count = COMPLETION_TOKENS
    echo: bool = False
    logprobs: TopCount | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompt_alternatives(self) -> int | None:
        counts = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((count for count in counts if count is not None), default=None)


class ChatBody(GenerationBody):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @property
    def output_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None


class HiddenQueryBody(PromptBody):
    layers: Annotated[
        Annotated[Integers, Field(min_length=1)] | Literal["all"],
        expected('a list of layer numbers, or "all"'),
    ] = Field(default=[-1])
    pooling: Pooling = "none"
    positions: Annotated[Integers, Field(min_length=1)] | None = None


class HiddenStatesBody(HiddenQueryBody):
    encoding_format: Literal["float", "base64", "safetensors"] = "float"


class LookupBody(HiddenQueryBody):
    """Any completion, chat or hidden-states body."""

    echo: bool = False
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None

    @property
    def goes_on(self) -> bool:
        """Whether it asks for a reply. A bare prompt is taken for a completion's."""
        if self._limit is not None:
            return self._limit > 0
        return not self.model_fields_set & {"layers", "pooling", "positions"}

    @property
    def _limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def output_tokens(self) -> int | None:
        if self._limit is not None:
            return self._limit
        if self.truncate_prompt_tokens != -1 or not self.goes_on:
            return 0
        # What is kept of the prompt depends on the room that its own route leaves for a reply.
        return None if self.messages else COMPLETION_TOKENS


class PinBody(PromptBody):
    ttl_seconds: Annotated[float, Field(gt=0, le=limits.PIN_SECONDS)] = 3600
    add_generation_prompt: bool | None = Field(False, description="False, so any turn may follow.")


class TokenizeBody(PromptBody):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: Integers
