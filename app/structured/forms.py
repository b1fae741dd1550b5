"""Grammars for a reply's text, and for a tool's arguments, from what a request asks for."""

import json
import re
from typing import Any, NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from kvlens.app import limits
from kvlens.app.answers import Json
from kvlens.app.conversation import Function
from kvlens.app.output_formats import ResponseFormat, StructuredOutputs
from kvlens.app.structured.json_schema import check_schemas, enforceable, refusal

# Between two of JSON's tokens. With no bound, a small model can spend all of its own there.
WHITESPACE = r" |\n[ \t]{0,8}"
# As chat templates write JSON, so that a call that is sent back has the same tokens.
TEMPLATE_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# They would get round the checks on schemas, or change how the engine samples.
LARK_EXTENSIONS = re.compile(r"%(json|llguidance|lark)\b|[\[,]\s*(max_tokens|temperature|stop)\s*=")


class Form(NamedTuple):
    param: str
    grammar: Json  # an entry in llguidance's list of grammars


def text_form(
    openai: ResponseFormat, vllm: StructuredOutputs, beside_bare_calls: bool = False
) -> Form | None:
    given = {f"structured_outputs.{name}": value for name, value in _constraints(vllm).items()}
    if openai.type == "json_schema" and openai.json_schema is None:
        raise refusal("response_format.json_schema", "It is needed with the type json_schema")
    if openai.type != "text":
        described = openai.json_schema if openai.type == "json_schema" else None
        schema = described.schema_ if described else None
        given["response_format"] = {"type": "object"} if schema is None else schema
    if len(given) > 1:
        raise refusal("structured_outputs", f"Give only one of {' and '.join(given)}")
    for param, value in given.items():
        kind = param.rpartition(".")[2]
        if isinstance(value, list):
            value = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
            value = value.replace("\x7f", r"\u007f")  # Lark refuses it bare, and JSON leaves it so
        if isinstance(value, str) and len(value) > limits.GRAMMAR_CHARACTERS and kind != "json":
            raise refusal(param, f"It may have {limits.GRAMMAR_CHARACTERS} characters")
        match kind:
            case "regex":
                lark = f"start: /{regex_to_lark(value, 'dw')}/"
            case "choice":
                lark = f"start: CHOICE\nCHOICE: {value}"
            case "grammar":
                lark = _lark(value, param)
            case _:
                return _json_form(value, param, vllm, beside_bare_calls)
        return Form(param, {"lark_grammar": lark})
    return None


def arguments_form(function: Function, param: str, forced: bool) -> Form:
    """A call that the model chose freely follows its schema only if that is strict."""
    schema: Json = {"type": "object"}
    if function.strict or forced:
        given = function.parameters or {"properties": {}}
        if "object" not in given.get("type", "object"):
            raise refusal(param, "The schema must be of type object")
        schema = enforceable(given, param, closed=True, lenient=not function.strict)
        if "$ref" not in schema:  # a recursive one could have no other keyword beside it
            schema["type"] = "object"
    options = TEMPLATE_SPACING | {"lenient": not function.strict}
    return Form(param, {"json_schema": schema | {"x-guidance": options}})


def _constraints(vllm: StructuredOutputs) -> Json:
    all_of_them = {
        "json": vllm.json_,
        "json_object": {"type": "object"} if vllm.json_object else None,
        "regex": vllm.regex,
        "choice": vllm.choice,
        "grammar": vllm.grammar,
    }
    return {name: value for name, value in all_of_them.items() if value is not None}


def _json_form(schema: Any, param: str, vllm: StructuredOutputs, beside_bare_calls: bool) -> Form:
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError):
            schema = None
        if not isinstance(schema, dict):
            raise refusal(param, "The text must be a JSON object")
    check_schemas({param: schema})
    schema = enforceable(schema, param, vllm.disable_additional_properties, lenient=False)
    spacing: Json = {"whitespace_pattern": vllm.whitespace_pattern or WHITESPACE}
    if vllm.disable_any_whitespace:
        spacing = {"whitespace_flexible": False}
    if beside_bare_calls:
        # Llama's calls are JSON too. The lexer can follow both only if they are spaced alike,
        # and the parser would take an answer with this key for a call.
        spacing = TEMPLATE_SPACING
        if "$ref" not in schema and "parameters" not in schema.get("required", ()):
            schema.setdefault("properties", {}).setdefault("parameters", False)
    return Form(param, {"json_schema": schema | {"x-guidance": spacing}})


def _lark(grammar: str, param: str) -> str:
    # llguidance follows rules and brackets on its stack.
    if len(re.findall(r"[:(\[]", grammar)) > limits.GRAMMAR_PARTS:
        raise refusal(param, f"A grammar may have {limits.GRAMMAR_PARTS} rules and brackets")
    if extension := LARK_EXTENSIONS.search(grammar):
        raise refusal(param, f"{extension[1] or extension[2]} is not supported in a grammar")
    try:
        return any_to_lark(grammar.removeprefix("\ufeff").replace("\r\n", "\n"))
    except Exception as error:  # its parser has no error of its own
        raise refusal(param, f"It is neither Lark nor GBNF: {error}") from None
