"""The chat request that a Responses request stands for."""

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from kvlens.app.answers import Json
from kvlens.app.responses_api.schemas import (
    AllowedFunctions,
    FunctionChoice,
    Item,
    Part,
    ResponsesBody,
)
from kvlens.app.schemas import ChatBody

# Chat's fields, as patterns, with their names here.
NAMES = {
    r"messages.*": "input",
    r"(tools\[\d+\])\.function": r"\1",
    r"response_format(\.json_schema)?": "text.format",
    r"reasoning_effort": "reasoning.effort",
}


def chat_body(body: ResponsesBody) -> ChatBody:
    fields = (body.model_extra or {}) | {
        "messages": _messages(body),
        "tools": [{"type": "function", "function": given(tool)} for tool in body.tools],
        "tool_choice": _tool_choice(body.tool_choice),
        "reasoning_effort": body.reasoning.effort,
        "logprobs": bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
        "top_logprobs": body.top_logprobs,
        "stream": body.stream,
        "stream_options": {"include_usage": True},
    }
    if body.max_output_tokens is not None:
        fields["max_completion_tokens"] = body.max_output_tokens
    if (form := body.text.format).type != "text":
        schema = given(form) if form.type == "json_schema" else None
        fields["response_format"] = {"type": form.type, "json_schema": schema}
    try:
        return ChatBody.model_validate(fields)
    except ValidationError as error:  # in a field that is passed on under its own name
        problem = error.errors()[0]
        raise RequestValidationError([{**problem, "loc": ("body", *problem["loc"])}]) from None


def given(model: BaseModel) -> Json:
    """The fields that the caller set. `model_dump` would balk at a deep schema."""
    fields = type(model).model_fields.items()
    return {f.alias or n: getattr(model, n) for n, f in fields if n in model.model_fields_set}


def _tool_choice(choice: str | FunctionChoice | AllowedFunctions) -> str | Json:
    if isinstance(choice, FunctionChoice):
        return {"type": "function", "function": {"name": choice.name}}
    if isinstance(choice, AllowedFunctions):
        allowed = {"mode": choice.mode, "tools": [_tool_choice(tool) for tool in choice.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice


def _messages(body: ResponsesBody) -> list[Json]:
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    for item in body.input:
        if item.type == "function_call_output":
            result = {"tool_call_id": item.call_id, "content": _text(item.output)}
            messages.append({"role": "tool", **result})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": _text(item.content)})
        else:
            if not (messages and _continues(messages[-1], item)):
                messages.append({"role": "assistant", "tool_calls": []})
            _add_to_turn(messages[-1], item)
    return messages


def _continues(message: Json, item: Item) -> bool:
    """One reply's reasoning, text and calls are several items, and one message of a chat."""
    if message["role"] != "assistant":
        return False
    return item.type == "function_call" or bool(message["tool_calls"]) or "content" not in message


def _add_to_turn(message: Json, item: Item) -> None:
    if item.type == "function_call":
        function = {"name": item.name, "arguments": item.arguments}
        message["tool_calls"].append({"id": item.call_id, "function": function})
    else:
        field = "content" if item.type == "message" else "reasoning"
        message[field] = message.get(field, "") + _text(item.content or item.summary)


def _text(parts: list[Part]) -> str:
    return "\n".join(part.text for part in parts)
