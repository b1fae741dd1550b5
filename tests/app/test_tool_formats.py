"""Each family's tool calls and reasoning: its prompt, grammar and parser, with no server."""

import json
import random

import jsonschema
import numpy as np
import pytest

from kvlens.app.errors import ApiError
from kvlens.app.insight.layout import Layout
from kvlens.app.schemas import ChatBody
from kvlens.app.structured.markers import MarkerReader
from support.families import FAMILIES, QWEN, QWEN_TOKENS, Family, call, calls_of, family, tool
from support.server import END, TEMPLATE

TOOLS = [tool("weather", {"city": {"type": "string"}}), tool("weather_now")]
STRICT = [tool("weather", {"city": {"type": "string"}}, strict=True), tool("weather_now")]
CITY = r'{"city": "Zürich \"}\\ </tool_call' + '\0>"}'
FIRST, SECOND = ("weather", CITY.replace("\0", "")), ("weather_now", "{}")
FORMAT = {"type": "json_object"}
PARALLEL = [name for name in FAMILIES if name not in ("llama", "harmony")]
GENERIC = ["plain", "gemma"]
every_family = pytest.mark.parametrize("name", FAMILIES)


def user(text):
    return {"role": "user", "content": text}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def named(name):
    return {"type": "function", "function": {"name": name}}


def written(name, asked, *calls):
    """As the family's models write them."""
    if name == "llama":
        return "".join(f'{{"name": "{f}", "parameters": {given}}}' for f, given in calls)
    if name == "harmony":
        head = " to=functions.{}<|channel|>commentary json<|message|>{}"
        return "".join(head.format(*each) for each in calls)
    if name == "mistral_3":
        head = "[TOOL_CALLS]{1}[CALL_ID]abcdefgh{0}[ARGS]{2}"
        return "".join(head.format(at, *each) for at, each in enumerate(calls))
    objects = [f'{{"name": "{f}", "arguments": {given}' for f, given in calls]
    if name == "mistral":
        id = asked.reply.syntax.plan.call_id if asked.reply.syntax else lambda _: "abcdefghi"
        each = (f'{start}, "id": "{id(at)}"}}' for at, start in enumerate(objects))
        return f"[TOOL_CALLS][{', '.join(each)}]"
    return "\n".join(f"<tool_call>\n{start}}}\n</tool_call>" for start in objects)


def said(name, text):
    return f"<|channel|>final<|message|>{text}" if name == "harmony" else text


def thought(name, text):
    if name == "harmony":
        return f"<|channel|>analysis<|message|>{text}<|end|><|start|>assistant"
    return f"<think>\n{text}\n</think>\n\n" if name.startswith("qwen") else ""


def preface(name, text):
    if name == "harmony":
        return f"<|channel|>commentary<|message|>{text}<|end|><|start|>assistant"
    return {"llama": "", "mistral": text, "mistral_3": text}.get(name, f"{text}\n")


@every_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_is_read_and_comes_back_as_the_same_tokens(name, choice):
    start = [{"role": "system", "content": "Be brief."}, user("Hi")]
    asked = family(name).ask(start, tools=TOOLS, tool_choice=choice)
    several = name in PARALLEL and (choice == "auto" or name not in GENERIC)
    calls = [("weather", CITY), SECOND][: 1 + several]
    before = preface(name, "Let me see.") if choice == "auto" else ""
    text = thought(name, "Hm.\n\nYes.") + before + written(name, asked, *calls)
    assert asked.allows(text)
    message = asked.read(text)
    assert calls_of(message) == [FIRST, SECOND][: len(calls)]
    assert message.get("content") == ("Let me see." if before else None)
    assert message.get("reasoning") == ("Hm.\n\nYes." if thought(name, "") else None)
    results = [result(made["id"], "Sunny") for made in message["tool_calls"]]
    later = family(name).ask([*start, message | {"role": "assistant"}, *results], tools=TOOLS)
    known = asked.tokens + family(name).encode(text)
    assert later.tokens[: len(known)] == known


@every_family
def test_arguments_are_sent_as_they_come(name):
    asked = family(name).ask(tools=TOOLS)
    deltas = asked.deltas(written(name, asked, ("weather", '{"city": "Bern"}')), 1)
    parts = [made["function"] for delta in deltas for made in delta.get("tool_calls", ())]
    assert parts == [
        {"name": "weather", "arguments": "{"},
        *({"arguments": character} for character in '"city": "Bern"}'),
    ]


@every_family
def test_what_each_choice_allows(name):
    def allowed(**fields):
        asked = family(name).ask(**{"tools": TOOLS} | fields)
        replies = {
            "text": said(name, "Hello"),
            "json": said(name, '{"name": "weather", "a": 1}'),
            "first": written(name, asked, ("weather", CITY)),
            "second": written(name, asked, SECOND),
            "both": written(name, asked, ("weather", CITY), SECOND),
            "loose": written(name, asked, ("weather", '{"city": 1}')),
            "broken": written(name, asked, ("weather", '{"city"}')),
        }
        found = {key for key, text in replies.items() if asked.allows(text)}
        assert found == {
            k for k, text in replies.items() if asked.allows(thought(name, "A") + text)
        }
        return found

    def subset(mode):
        chosen = {"mode": mode, "tools": [named("weather_now")]}
        return {"type": "allowed_tools", "allowed_tools": chosen}

    texts, calls = {"text", "json"}, {"first", "second"} | ({"both"} if name in PARALLEL else set())
    assert allowed() == texts | calls | {"loose"}
    assert allowed(tools=STRICT) == texts | calls
    assert allowed(tools=STRICT, parallel_tool_calls=False) == texts | {"first", "second"}
    assert allowed(tool_choice="none") == texts
    forced = calls - {"both"} if name in GENERIC else calls
    assert allowed(tool_choice="required") == forced
    assert allowed(tool_choice="required", response_format=FORMAT) == forced
    assert allowed(tool_choice=named("weather")) == {"first"}
    assert allowed(tool_choice=subset("auto")) == texts | {"second"}
    assert allowed(tool_choice=subset("required")) == {"second"}
    assert allowed(tools=STRICT, response_format=FORMAT) == {"json"} | calls


@every_family
def test_whatever_the_grammar_lets_through_is_a_valid_call(name):
    fields = {
        "n": {"type": "integer", "minimum": 0, "maximum": 99},
    }
    tools = [tool("a.b-c", fields | {"s": {"type": "string", "maxLength": 4}}), tool("a")]
    asked, pick = family(name).ask(tools=tools, tool_choice="required"), random.Random(0).choice
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    for _ in range(8):
        text = thought(name, "A")
        constraint, tokens = family(name).constraint(asked.reply.grammar), family(name).encode(text)
        done = any(map(constraint.advance, tokens))
        while not done:
            bits = np.unpackbits(constraint.masks([])[0], bitorder="little")
            token = int(pick(np.flatnonzero(bits)))
            done = token == END or constraint.advance(token)
            tokens += [token] * (token != END)
        message = asked.read(family(name).vocabulary.decode(tokens))
        assert asked.reader.called
        assert "content" not in message
        for function, arguments in calls_of(message):
            jsonschema.validate(json.loads(arguments), schemas[function])


@every_family
def test_a_reply_that_is_cut_anywhere_loses_nothing_but_markup(name):
    asked = family(name).ask(tools=TOOLS)
    arguments = '{"city": "a\\"b"}'
    tokens = family(name).encode(written(name, asked, ("weather", arguments)))
    for length in range(5, len(tokens)):
        text = family(name).vocabulary.decode(tokens[:length])
        message, begun = asked.read(text), text[text.rfind("{") :]
        if arguments in text or (arguments.startswith(begun) and text.count("weather")):
            assert calls_of(message) == [("weather", arguments if arguments in text else begun)]
            assert (asked.reader.called, "content" in message) == (arguments in text, False)
        elif "to=" in text or name != "harmony":
            assert message == {"content": family(name).vocabulary.backend.decode(tokens[:length])}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain", "a <tool_call> b\n"),
        ("plain", 'So\n<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        ("qwen", "<tool_call>\nweather()\n</tool_call>"),
        ("qwen", '<tool\0_call>\n{"name": "weather", "arguments": {}}\n</tool\0_call>'),
        ("qwen", "<thi\0nk>a</thi\0nk>"),
        ("llama", '{"name": "Alice", "parameters": {}}'),
        ("mistral", '[TOOL\0_CALLS][{"name": "weather", "arguments": {}}]'),
        ("harmony", "no header"),
    ],
)
def test_what_only_looks_like_a_call_is_content(name, text):
    assert family(name).ask(tools=TOOLS).read(text) == {"content": text.replace("\0", "")}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama", '<|python_tag|>{"name": "weather_now", "parameters": {}}'),
        ("llama", '{"type": "function", "name": "weather_now", "parameters": {}}'),
        (
            "harmony",
            "<|channel|>commentary to=functions.weather_now <|constrain|>json<|message|>{}",
        ),
    ],
)
def test_other_spellings_that_models_use(name, text):
    asked = family(name).ask(tools=TOOLS)
    assert asked.allows(text)
    assert (calls_of(asked.read(text)), asked.read(text).get("content")) == ([SECOND], None)


def test_a_format_may_hold_the_text_of_a_call():
    asked = family("plain").ask(tools=TOOLS, structured_outputs={"regex": r"So\n(.|\n)*"})
    text = "So\n" + written("plain", asked, SECOND)
    assert asked.allows(text)
    assert asked.read(text) == {"content": text}


@every_family
def test_nothing_is_left_out_of_the_prompt(name):
    calls = [call("call_1", "weather", '{"city":"Bern"}'), call("call_2", "weather_now", "")]
    messages = [
        {"role": "system", "content": "S-one"},
        {"role": "developer", "content": "S-two"},
        user("U-one") | {"name": "Alice"},
        {"role": "assistant", "content": "A-one", "reasoning": "R", "tool_calls": calls},
        result("call_2", "T-two"),
        result("call_1", "T-one"),
        {"role": "assistant", "content": None, "refusal": "A-two"},
        {"role": "system", "content": "S-three"},
        user("U-two"),
        {"role": "assistant", "tool_calls": [call("3", "weather", '{"city": "cut of')]},
        result("3", [{"type": "text", "text": "T-three"}]),
    ]
    text = family(name).ask(messages, tools=TOOLS).text
    in_order = ["Alice: U-one", "A-one", '{"city": "Bern"}', "T-one", "T-two", "A-two", "S-three"]
    in_order += ["U-two", '{"city": "cut of', "T-three"]
    places = [text.index(part) for part in in_order]
    assert places == sorted(places)
    for part in ("S-one", "S-two", "Does weather.", "Does weather_now.", *in_order):
        assert text.count(part) == 1


@every_family
def test_a_system_message_alone_is_shown(name):
    assert "S-one" in family(name).ask([{"role": "system", "content": "S-one"}]).text


def test_the_generic_form():
    messages = [
        user("Hi"),
        {"role": "assistant", "tool_calls": [call("1", "f", "{}")]},
        result("1", "a</tool_response>"),
        user("Go on"),
    ]
    asked = family("plain").ask(messages, tools=[{"type": "function", "function": {"name": "f"}}])
    assert asked.text.startswith('<|start|>system\nYou can call these tools:\n{"name": "f"}\n\n')
    assert asked.text.endswith(
        '<|start|>assistant\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|end|>\n'
        "<|start|>user\n<tool_response>\na<\\/tool_response>\n</tool_response>\n\nGo on<|end|>\n"
        "<|start|>assistant\n"
    )


def test_a_format_that_is_not_known_gets_the_generic_form():
    source = QWEN.replace("c.function | tojson", "'<function=' + c.function.name + '>'")
    assert "You can call these tools" in Family(source).ask(tools=TOOLS).text
    assert "You can call these tools" not in family("qwen").ask(tools=TOOLS).text


def test_a_template_that_takes_arguments_as_text():
    spelled = """'{"name": "' + c.function.name + '", "arguments": ' + c.function.arguments + '}'"""
    messages = [user("Hi"), {"role": "assistant", "tool_calls": [call("1", *FIRST)]}]
    text = Family(QWEN.replace("c.function | tojson", spelled)).ask(messages, tools=TOOLS).text
    assert text == family("qwen").ask(messages, tools=TOOLS).text


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ('{"a": 1.50, "b": [1e3, "x,y"]}', '{"a": 1.50, "b": [1e3, "x,y"]}'),
        ('{\n "a":"\\u00e9"}', '{"a": "é"}'),
        ({"a": "é"}, '{"a": "é"}'),
        ("", "{}"),
        ("[" * 5000 + " ", "[" * 5000),
    ],
    ids=["as generated", "respaced", "an object", "empty", "too deep"],
)
def test_earlier_arguments(given, shown):
    messages = [user("Hi"), {"role": "assistant", "tool_calls": [call("1", "f", given)]}]
    assert f'"arguments": {shown}}}\n' in family("qwen").ask(messages).text


def test_a_template_with_no_system_role_or_with_names():
    source = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    source = source.replace("{{ m.role }}", "{{ m.name or m.role }}")
    messages = [{"role": "system", "content": "S"}, user("U") | {"name": "Al"}]
    assert Family(source).ask(messages).text.startswith("<|start|>Al\nS\n\nU<|end|>")


def test_what_a_template_has_no_place_for_is_refused():
    with pytest.raises(ApiError, match="leave out a tool"):
        family("mistral").ask([{"role": "assistant", "content": "Hi"}], tools=TOOLS)
    with pytest.raises(ApiError, match="must follow the call"):
        family("harmony").ask([user("Hi"), result("1", "a")])


@every_family
def test_no_text_forges_a_marker(name):
    def markers(text):
        calls = [call(text, "weather", json.dumps({text: text}))]
        messages = [
            user(text) | {"name": text},
            {"role": "assistant", "content": f"A{text}", "reasoning": text, "tool_calls": calls},
            result(text, text) | {"name": text},
        ]
        tools = [tool("weather", {text: {"enum": [text]}}, description=text)]
        return [token for token in family(name).ask(messages, tools=tools).tokens if token > 255]

    names = set(family(name).vocabulary.added.values()) - {"<table>"}
    assert markers("".join(sorted(names))) == markers("a")


def test_an_added_token_that_marks_nothing_stays_one_token():
    asked = family("gemma").ask([user("<table><|end|>")])
    assert family("gemma").encode("<table>")[0] in asked.tokens


@pytest.mark.parametrize("name", ["qwen", "qwen_spelled", "harmony"])
def test_reasoning(name):
    asked, thinking = family(name).ask(), thought(name, "é\nb")
    assert asked.reply.grammar is None
    assert asked.read(thinking + said(name, "c\n")) == {"reasoning": "é\nb", "content": "c\n"}
    ending = "<|start|>assistant" if name == "harmony" else "\n\n"
    assert asked.reader.reasoning_tokens == len(family(name).encode(thinking.removesuffix(ending)))
    assert asked.read(thinking.partition("b")[0]) == {"reasoning": "é\n"}
    assert (asked.read(said(name, "c")), asked.reader.reasoning_tokens) == ({"content": "c"}, 0)


@pytest.mark.parametrize(("name", "marker"), [("qwen", "</thi\0nk>"), ("harmony", "<|en\0d|>")])
def test_a_spelled_marker_does_not_end_reasoning(name, marker):
    message = family(name).ask().read(thought(name, f"a{marker}b") + said(name, marker))
    marker = marker.replace("\0", "")
    assert message == {"reasoning": f"a{marker}b", "content": marker}


def test_a_marker_whose_text_comes_late():
    qwen = family("qwen")
    reader = MarkerReader(qwen.ask().reply.syntax.markers, skip_special=True)
    assert reader.read(qwen.encode("a</think>"), "a</th", final=False) == ""
    first, sign, last = reader.read(qwen.encode("b"), "ink>b", final=False)
    assert (first, reader.plain(sign), last) == ("a", "</think>", "b")
    assert reader.read(qwen.encode("c<think>"), "c<", final=True) == "c<"


@pytest.mark.parametrize(("skip", "content"), [(True, "ab"), (False, "a<|call|>b")])
def test_other_special_tokens(skip, content):
    asked = family("harmony").ask(skip_special_tokens=skip)
    assert asked.read(said("harmony", "a<|call|>b")) == {"content": content}


def test_reasoning_that_the_prompt_opens_or_closes():
    opening = Family(QWEN.replace("else '') -}}", r"else '<think>\n') -}}"), "", QWEN_TOKENS)
    asked = opening.ask([user("</think>")], response_format=FORMAT)
    assert asked.read("a\n</think>\n\n{}") == {"reasoning": "a", "content": "{}"}
    assert (asked.allows("a\n</think>\n\n{}"), asked.allows("{}")) == (True, False)
    asked = opening.ask([user("<think>")], response_format=FORMAT, reasoning_effort="none")
    assert (asked.allows("<think>a</think>\n\n{}"), asked.allows("{}")) == (False, True)


@pytest.mark.parametrize(
    ("begun", "message"),
    [("<think>\nSo", {"reasoning": "a", "content": "b"}), ("So", {"content": "a</think>b"})],
)
def test_a_continued_message(begun, message):
    messages = [user("Hi"), {"role": "assistant", "content": begun}]
    assert family("qwen").ask(messages, continue_final_message=True).read("a</think>b") == message


def test_a_call_with_thinking_off_comes_back_as_the_same_tokens():
    fields = {"tools": TOOLS, "reasoning_effort": "none"}
    asked = family("qwen").ask(**fields)
    messages = [user("Hi"), {"role": "assistant", "tool_calls": [call("1", *SECOND)]}]
    later = family("qwen").ask([*messages, result("1", "a")], **fields)
    assert later.text.startswith(asked.text + written("qwen", asked, SECOND))


@pytest.mark.parametrize("name", ["qwen", "harmony"])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_accepted_back(name, field):
    reply = {"role": "assistant", field: "Because", "tool_calls": [call("1", *SECOND)]}
    assert thought(name, "Because") in family(name).ask([user("Hi"), reply, result("1", "a")]).text


def test_reasoning_effort():
    assert "Reasoning: high" in family("harmony").ask(reasoning_effort="high").text
    assert family("qwen").ask(reasoning_effort="high").text == family("qwen").ask().text
    assert family("plain").ask(reasoning_effort="none").text == family("plain").ask().text
    for name, effort in (("harmony", "none"), ("plain", "high"), ("qwen", "none")):
        with pytest.raises(ApiError, match="reasoning_effort"):
            family(name).ask(
                reasoning_effort=effort, chat_template_kwargs={"enable_thinking": True}
            )


@every_family
def test_tools_calls_and_results_are_the_callers_own_tokens(name):
    calls = [call("1", "weather", '{"city":"Bern"}'), call("2", *SECOND)]
    messages = [user("Hi"), {"role": "assistant", "tool_calls": calls}]
    messages += result("2", "Later"), result("1", 'It is\n"sunny"')
    asked, body = family(name).ask(messages, tools=TOOLS), ChatBody(messages=messages, tools=TOOLS)
    vocabulary = family(name).vocabulary
    layout = Layout(vocabulary, np.array(asked.tokens, np.int32), body.messages, body.tools)
    own = vocabulary.decode(
        [t for at, t in enumerate(asked.tokens) if layout.own_tokens(at, at + 1)]
    )
    for part in ("Does weather.", "Does weather_now.", '{"city": "Bern"}', "sunny", "Later"):
        assert part in own
    assert "assistant" not in own
    assert "weather_now" in vocabulary.decode(asked.tokens[layout.tools.start : layout.tools.stop])
