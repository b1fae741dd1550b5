"""/v1/responses must say what chat says, in its own form."""

import json

import pytest

from support.responses import final_response, named_events, text_of, valid
from support.server import END, refusal

PATH = "/v1/responses"
LETTERS = {"logit_bias": {str(token): 100 for token in b"abcdefgh"}, "seed": 1}
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
FUNCTIONS = [{"name": name, "parameters": COLOUR, "strict": True} for name in ("paint", "mix")]
TOOLS = [{"type": "function", **function} for function in FUNCTIONS]


def respond(server, given="Hi", **body):
    """The whole response, which the streamed one must equal but for ids, times and hits."""

    def content(response):
        output = [item | {"id": None, "call_id": None} for item in response["output"]]
        return response["status"], output, response["usage"]["total_tokens"]

    body = {"input": given, "seed": 1, **body}
    whole = valid(server.post(PATH, **body))
    streamed = server.http.post(PATH, json=body | {"stream": True})
    assert content(final_response(named_events(streamed.text))) == content(whole)
    return whole


def test_the_reply_and_its_logprobs_are_those_of_chat(salted):
    extras = {"temperature": 0.7, "top_k": 5, "top_logprobs": 2, **LETTERS}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    chat = salted.post(
        "/v1/chat/completions", messages=messages, max_tokens=9, logprobs=True, **extras
    )
    response = respond(salted, instructions="Be brief.", max_output_tokens=9, **extras)
    ((part,),) = (item["content"] for item in response["output"])
    assert part["text"] == chat["choices"][0]["message"]["content"]
    assert part["logprobs"] == chat["choices"][0]["logprobs"]["content"]
    usage, tokens = response["usage"], chat["usage"]["prompt_tokens"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (tokens, 9)
    assert usage["input_tokens_details"] == {"cached_tokens": tokens, "cache_write_tokens": 0}
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert salted.get(f"/v1/cache/requests/{response['id']}")["route"] == PATH


def test_a_reply_with_no_text(server):
    ended = respond(server, logit_bias={str(END): 100}, metadata={"a": "b"}, store=True)
    assert (ended["status"], [text_of(item) for item in ended["output"]]) == ("completed", [""])
    assert (ended["metadata"], ended["store"]) == ({"a": "b"}, False)
    assert respond(server, max_output_tokens=0)["output"] == []


def test_null_means_absent(server):
    names = "instructions tools tool_choice text reasoning include previous_response_id metadata"
    nulls = dict.fromkeys([*names.split(), "temperature", "background", "truncation", "stream"])
    given = [{"type": None, "role": "user", "content": "Hi", "id": None}]
    first = respond(server, given, max_output_tokens=5, **nulls, **LETTERS)
    second = respond(server, max_output_tokens=5, **LETTERS)
    assert text_of(first["output"][0]) == text_of(second["output"][0])


def test_a_format_is_enforced(server):
    form = {"type": "json_schema", "name": "choice", "schema": COLOUR}
    response = respond(server, text={"format": form})
    assert json.loads(text_of(response["output"][0]))["colour"] in ("red", "blue")
    assert response["text"] == {"format": form}
    cut = respond(server, text={"format": {"type": "json_object"}}, max_output_tokens=1)
    assert text_of(cut["output"][0]) == "{"


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "mix"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "mix"}],
        },
    ],
)
def test_a_chosen_function_is_called(server, choice):
    response = respond(server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    (call,) = response["output"]
    assert (call["type"], call["name"], call["status"]) == ("function_call", "mix", "completed")
    assert json.loads(call["arguments"])["colour"] in ("red", "blue")
    assert (response["tools"], response["tool_choice"]) == (TOOLS, choice)


def test_items_make_the_prompt_that_their_messages_would(server):
    call = {"name": "mix", "arguments": '{"colour": "red"}'}
    parts = [{"type": "input_text", "text": text} for text in "ab"]
    items = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": "One."},
        {"role": "assistant", "content": "Two."},
        {"type": "message", "role": "user", "content": "<|end|>"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "I will."}]},
        *({"type": "function_call", "call_id": id, **call} for id in "12"),
        {"type": "function_call_output", "call_id": "1", "output": "Done"},
        {"type": "function_call_output", "call_id": "2", "output": parts},
    ]
    calls = [{"id": id, "type": "function", "function": call} for id in "12"]
    messages = [
        {"role": "developer", "content": "a\nb"},
        *items[1:3],
        {"role": "user", "content": "<|end|>"},
        {"role": "assistant", "content": "I will.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "Done"},
        {"role": "tool", "tool_call_id": "2", "content": "a\nb"},
    ]
    tools = [{"type": "function", "function": {"name": "mix"}}]
    chat = server.post("/v1/chat/completions", messages=messages, tools=tools, max_tokens=0)
    tools = [{"type": "function", "name": "mix"}]
    usage = respond(server, items, tools=tools, max_output_tokens=0)["usage"]
    assert usage["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"conversation": "conv_1"}, "conversation", "whole conversation"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input", "whole conversation"),
        ({"background": True}, "background", "not supported"),
        ({"prompt": {"id": "1"}}, "prompt", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format", "text.format"),
        ({"text": {"verbosity": "low"}}, "verbosity", "not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools", "'web_search' is not supported"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "defer_loading", "not supported"),
        ({"input": user({"type": "input_image"})}, "input", "'input_image' is not supported"),
        ({"input": user({"type": "input_text"})}, "input[0].content[0].text", "required"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0]", "call_id and arguments"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input[0]", "be read"),
        ({"input": []}, "input", "at least 1"),
        ({"input": "\ud800"}, "input", "surrogate"),
        ({"input": "a" * 1024}, "input", "This model's maximum context length is 1024 tokens"),
        ({"top_p": 2}, "top_p", "less than or equal to 1"),
        ({"stop_token_ids": [-1]}, "stop_token_ids", "outside the vocabulary"),
        ({"tools": TOOLS * 2}, "tools", "Two tools are named paint"),
        ({"tool_choice": {"type": "function", "name": "mix"}}, "tool_choice", "tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs a schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format", ""),
        ({"tools": [TOOLS[0] | {"parameters": {"type": 1}}]}, "tools[0].parameters", ""),
    ],
)
def test_a_refusal_names_the_field_before_any_stream(server, body, param, words):
    content = json.dumps({"input": "Hi", "stream": True} | body)
    response = server.http.post(PATH, content=content, headers={"Content-Type": "application/json"})
    error = refusal(response)
    assert error["param"].removesuffix(".schema") == param
    assert words in error["message"]
