"""Output formats and tool calls over HTTP. The tiny model is random: the grammar does it all."""

import json
import re

import jsonschema
import pytest

from kvlens.app import limits
from support.families import add_delta, calls_of, tool
from support.server import events, refusal

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "max_tokens": 250}
FIELDS = {"city": {"enum": ["Zürich", "a\nb"]}, "days": {"type": "integer", "enum": [1, 20]}}
OPEN = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}
SCHEMA = OPEN | {"additionalProperties": False}
TOOLS = [tool("weather", FIELDS), tool("time")]
TREE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
    "required": ["next"],
    "additionalProperties": False,
}


def with_schema(schema):
    described = {"name": "answer", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def favouring(text, bias=100):
    return {"logit_bias": dict.fromkeys(text.encode(), bias)}


def content(server, **body):
    (choice,) = server.post(CHAT, **HI | body)["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def chain(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("body", "schema"),
    [
        (with_schema(SCHEMA), SCHEMA),
        (with_schema(TREE) | favouring("{", 1), TREE),
        (with_schema(SCHEMA) | favouring(" \n\t\r"), SCHEMA),
        (with_schema(chain(300) | {"type": "null"}), {"type": "null"}),
        ({"response_format": {"type": "json_object"}} | favouring("}", 8), {"type": "object"}),
        ({"structured_outputs": {"json_object": True}} | favouring("}", 8), {"type": "object"}),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, SCHEMA),
        ({"structured_outputs": {"json": OPEN, "disable_additional_properties": True}}, SCHEMA),
    ],
)
def test_json(server, body, schema):
    jsonschema.validate(json.loads(content(server, **body)), schema)


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": r"\d{3}/é"}, "[0-9]{3}/é"),
        ({"choice": ["a\x7f"]}, "a\x7f"),
        ({"choice": ["yes", 'n"o', "<|end|>"]}, r'yes|n"o|<\|end\|>'),
        ({"grammar": 'start: "a" <|start|> "b"'}, "ab"),
        ({"grammar": 'start: "a" B\nB: /[bc]{2}/'}, "a[bc]{2}"),
        ({"grammar": '\ufeffroot ::= "a" b\r\n\r\nb ::= [bc] [bc]\r\n'}, "a[bc]{2}"),
        ({"json": {"const": [1, 2]}, "disable_any_whitespace": True}, r"\[1,2]"),
        ({"json": {"const": [1]}, "whitespace_pattern": "  "}, r"\[  1  ]"),
    ],
)
def test_vllms_forms_on_both_routes(server, outputs, pattern):
    body = {"structured_outputs": outputs} | favouring(" ")
    assert re.fullmatch(pattern, content(server, **body))
    for choice in server.complete(["a", "b"], n=2, **body)["choices"]:
        assert re.fullmatch(pattern, choice["text"])


def test_as_many_optional_properties_as_are_allowed(server):
    names = map(str, range(limits.OPTIONAL_PROPERTIES))
    schema = {"type": "object", "properties": {name: {"type": "null"} for name in names}}
    body = with_schema(schema | {"additionalProperties": False})
    body["logit_bias"] = {ord('"'): 20, ord("}"): 10}
    assert list(json.loads(content(server, **body)).values()) == [None]


def test_a_stop_string_or_max_tokens_cuts_a_format(server):
    body = {"structured_outputs": {"choice": ["abcdef"]}}
    assert content(server, stop="de", **body) == "abc"
    (choice,) = server.complete("a", max_tokens=2, **body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "length")


LOOP = {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}}
BAD_SCHEMAS = [
    ({"type": "dict"}, "malformed"),
    ({"properties": []}, "malformed"),
    ({"properties": {"a": {"required": True}}}, "malformed"),
    ({"$defs": {"a": 5}}, "malformed"),
    ({"$ref": "#"}, "refers to itself"),
    (LOOP, "refers to itself"),
    ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "refers to itself"),
    ({"$ref": "#/$defs/none"}, "points at nothing"),
    ({"$ref": "#/title", "title": "a"}, "points at no schema"),
    ({"$ref": "other.json#/a"}, "nothing is fetched"),
    ({"type": "object", "required": ["a"], "additionalProperties": False}, "nsatisfiable"),
    ({"properties": {"a": {"uniqueItems": True}}}, "uniqueItems"),
    ({"properties": {"a": {"type": "string", "pattern": "(?!a)"}}}, "look-around"),
    ({"x-guidance": {"lenient": True}}, "x-guidance"),
    ({"const": "\ud800"}, "Unicode"),
    (nested(limits.SCHEMA_DEPTH + 1), "levels deep"),
    (chain(3000), "levels in all"),
    ({"enum": [0] * limits.SCHEMA_VALUES}, "values in all"),
    ({"title": "a" * limits.SCHEMA_BYTES}, "bytes in all"),
    ({"properties": dict.fromkeys(range(limits.OPTIONAL_PROPERTIES + 1), True)}, "properties"),
]


def refused(server, path=CHAT, **body):
    body = (HI if path == CHAT else {"prompt": "Hi"}) | {"stream": True} | body
    headers = {"Content-Type": "application/json"}
    return refusal(server.http.post(path, content=json.dumps(body), headers=headers))


@pytest.mark.parametrize(("schema", "cause"), BAD_SCHEMAS, ids=[case[1] for case in BAD_SCHEMAS])
def test_a_bad_schema(server, schema, cause):
    error = refused(server, COMPLETE, **with_schema(schema))
    assert (error["param"], cause in error["message"]) == ("response_format", True), error


@pytest.mark.parametrize("schema", [{"type": "dict"}, LOOP, {"not": {}}, {"type": "string"}])
def test_a_bad_strict_tool_is_named(server, schema):
    tools = [tool("a"), tool("b", strict=True, parameters=schema)]
    assert refused(server, tools=tools)["param"] == "tools[1].function.parameters"


def outputs(**fields):
    return {"structured_outputs": fields}


RULES = "start: A0\n" + "".join(f'A{n}: "a" A{n + 1}\n' for n in range(5000))
BAD_FIELDS = [
    (outputs(regex="("), "structured_outputs.regex"),
    (outputs(regex="a" * (limits.GRAMMAR_CHARACTERS + 1)), "structured_outputs.regex"),
    (outputs(regex="a?" * 60000), "structured_outputs.regex"),  # it would compile for minutes
    (outputs(choice=[]), "structured_outputs.choice"),
    (outputs(json="{"), "structured_outputs.json"),
    (outputs(json={}, whitespace_pattern="("), "structured_outputs.json"),
    (outputs(grammar="nonsense"), "structured_outputs.grammar"),
    (outputs(grammar="start: start"), "structured_outputs.grammar"),
    (outputs(grammar="start: %json {}"), "structured_outputs.grammar"),
    (outputs(grammar=RULES), "structured_outputs.grammar"),
    (outputs(structural_tag="{}"), "structural_tag"),
    (outputs(regex="a") | with_schema(SCHEMA), "structured_outputs"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    (outputs(regex="a") | {"min_tokens": 1}, "min_tokens"),
    ({"tools": TOOLS, "tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": TOOLS, "tool_choice": tool("other")}, "tool_choice"),
    ({"tools": TOOLS * 2}, "tools"),
    ({"tools": [tool(f"f{n}") for n in range(limits.TOOLS + 1)]}, "tools"),
    ({"tools": [tool('a"b')]}, "tools[0].function.name"),
    ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].tool_call_id"),
    ({"messages": [{"role": "user", "content": "a", "reasoning": "b"}]}, "messages[0].reasoning"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"path": COMPLETE, "tools": TOOLS}, "tools"),
    ({"path": COMPLETE, "tool_choice": "required"}, "tool_choice"),
]


@pytest.mark.parametrize(("body", "param"), BAD_FIELDS, ids=[case[1] for case in BAD_FIELDS])
def test_a_bad_field(server, body, param):
    assert refused(server, **body)["param"] == param


def test_a_forced_call_follows_what_can_be_enforced_of_a_loose_schema(server):
    odd = {"enum": ["a"], "format": "mine", "pattern": "(?!b)", "not": {"const": "b"}}
    body = {"tools": [tool("f", {"x": odd})], "tool_choice": tool("f")}
    message = server.post(CHAT, **HI | body)["choices"][0]["message"]
    assert calls_of(message) == [("f", '{"x": "a"}')]


@pytest.mark.parametrize("choice", ["required", tool("weather")])
def test_calls_whole_and_streamed(server, choice):
    body = HI | {"tools": TOOLS, "tool_choice": choice, "n": 3}
    whole = server.post(CHAT, **body)["choices"]
    messages, reasons = [{}, {}, {}], {}
    for chunk in events(server.http.post(CHAT, json=body | {"stream": True})):
        for part in chunk["choices"]:
            add_delta(messages[part["index"]], part["delta"])
            reasons[part["index"]] = part["finish_reason"]
    for each, message in zip(whole, messages, strict=True):
        assert calls_of(each["message"]) == calls_of(message) != []
        assert (each["message"]["content"], message.get("content")) == (None, None)
        assert each["finish_reason"] == reasons[each["index"]] == "tool_calls"
        for name, arguments in calls_of(message):
            schema = SCHEMA if name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(arguments), schema)
    ids = [made["id"] for each in whole for made in each["message"]["tool_calls"]]
    assert len(set(ids)) == len(ids)


def test_a_call_that_is_cut_short_is_not_a_finished_one(server):
    body = HI | {"tools": TOOLS, "tool_choice": tool("weather")}
    for cut, reason in (({"max_tokens": 49}, "length"), ({"stop": "ty"}, "stop")):
        (choice,) = server.post(CHAT, **body | cut)["choices"]
        assert calls_of(choice["message"]) == [("weather", '{"ci')]
        assert choice["finish_reason"] == reason


def test_the_next_turn_hits_the_call(server):
    body = HI | {"tools": TOOLS, "tool_choice": tool("weather"), "max_tokens": 150}
    first = server.post(CHAT, **body)
    message = first["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Sun"}
    body |= {"messages": [*HI["messages"], message, result], "tool_choice": "none", "max_tokens": 1}
    expected = server.post("/v1/cache/lookup", **body)["cached_tokens"]
    cached = server.post(CHAT, **body)["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached == expected >= first["usage"]["total_tokens"] - 1


def test_a_free_choice_may_be_text_of_any_length(server):
    body = HI | {"tools": TOOLS, "max_tokens": 20, "ignore_eos": True} | favouring("a")
    (choice,) = server.post(CHAT, **body)["choices"]
    assert choice["message"] == {"role": "assistant", "content": "a" * 20, "refusal": None}


def test_reordered_tools_are_explained(salted):
    tools = [tool("first", description="Looks up the weather in a city, for some days ahead.")]
    tools.append(tool("other", description="Books a table for dinner at a restaurant nearby."))
    salted.post(CHAT, **HI | {"tools": tools, "max_tokens": 1})
    body = HI | {"tools": tools[::-1], "max_tokens": 1}
    expected = salted.post("/v1/cache/lookup", **body)["miss"]
    assert (expected["reason"], expected["cause"]) == ("diverged", "reordered")
    assert expected["advice"].startswith("The list of tools has")
    id = salted.post(CHAT, **body)["id"]
    assert salted.get(f"/v1/cache/requests/{id}")["miss"] == expected
