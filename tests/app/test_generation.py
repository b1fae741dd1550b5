"""Completions and chat on the tiny model, whose token ids are bytes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.server import END, START, events

HELLO = [{"role": "user", "content": "Hello"}]
# Sampled replies in lower-case letters only.
LETTERS = {"seed": 1, "logit_bias": dict.fromkeys(range(97, 123), 100)}


def only(*tokens):
    return {"seed": 1, "logit_bias": dict.fromkeys(tokens, 100)}


def first(server, prompt="Hi", **body):
    return server.complete(prompt, return_token_ids=True, **body)["choices"][0]


def join(whole, part):
    """Adds a streamed choice to what came before, as a client does."""
    for key, value in part.items():
        key = "message" if key == "delta" else key
        if whole.get(key) is None:
            whole[key] = value
        elif isinstance(value, dict):
            join(whole[key], value)
        elif key != "index":
            whole[key] += value


def streamed(server, path, **body):
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(server.http.post(path, json=body))
    choices = {}
    for chunk in chunks:
        assert (chunk["id"], chunk["usage"]) == (last["id"], None)
        for choice in chunk["choices"]:
            join(choices.setdefault(choice["index"], {}), choice)
    assert last["choices"] == []
    return [choices[index] for index in range(len(choices))], last["usage"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi", "temperature": 0}),
        ("/v1/completions", {"prompt": ["Hi", "é€"], "n": 2, "echo": True, "logprobs": 2}),
        ("/v1/completions", {"prompt": [1, 2], "prompt_logprobs": 1, "return_token_ids": True}),
        ("/v1/completions", {"prompt": "Hi", "echo": True, "logprobs": 0, "max_tokens": 0}),
        ("/v1/completions", {"prompt": "é" * 150, "echo": True, "logprobs": 20}),  # off the loop
        ("/v1/completions", {"prompt": "Hi", "stop": ["aab", "bbb"], **only(97, 98)}),
        ("/v1/completions", {"prompt": "Hi", "return_hidden_states": True}),
        ("/v1/chat/completions", {"messages": HELLO, "n": 3, "logprobs": True, "top_logprobs": 2}),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 0}),
    ],
)
def test_a_stream_adds_up_to_the_whole_answer(server, path, body):
    body = {"seed": 3, "max_tokens": 40} | body
    whole = server.post(path, **body)
    server.post("/reset_prefix_cache")
    assert streamed(server, path, **body) == (whole["choices"], whole["usage"])


def test_continuous_usage_counts_the_tokens_sent_so_far(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "Hi", "n": 3, "stream": True, "stream_options": options, **LETTERS}
    sent = 0
    for chunk in events(server.http.post("/v1/completions", json=body)):
        sent += sum(len(choice["text"]) for choice in chunk["choices"])
        assert chunk["usage"]["completion_tokens"] == sent
    assert sent == 3 * 16


def test_a_seed_repeats_and_choices_differ(server):
    def texts(**body):
        return [c["text"] for c in server.complete("Hi", **LETTERS | body)["choices"]]

    three = texts(n=3)
    assert len(set(three)) == 3
    assert texts(n=3) == three
    assert texts() == three[:1]
    assert texts(seed=-(2**63)) != three[:1]
    assert texts(seed=None) != texts(seed=None)


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-300}]
)
def test_the_narrowest_sampling_is_greedy(server, narrow):
    greedy = first(server, temperature=0)
    assert first(server, seed=1, **narrow) == greedy != first(server, seed=1)


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_a_penalty_lessens_repeats(server, name):
    body = {"temperature": 0, "max_tokens": 100, "ignore_eos": True}
    plain, penalised = first(server, **body), first(server, **body, **{name: 2})
    assert len(set(penalised["token_ids"])) > len(set(plain["token_ids"]))


def test_sampling_defaults_are_openais_and_the_log_says_so(server):
    neutral = first(server, seed=1, temperature=1, top_k=0, repetition_penalty=1)
    assert first(server, seed=1) == neutral
    assert first(server, seed=1, top_k=1, repetition_penalty=1.5) != neutral
    assert "generation_config.json suggests top_k=1, repetition_penalty=1.5" in server.log


def test_a_batch_is_its_prompts_one_by_one(server):
    body = {"n": 2, "logprobs": 1, **LETTERS}
    batch = server.complete(["one", "three"], **body)
    alone = [c for text in (b"one", b"three") for c in server.complete([*text], **body)["choices"]]
    assert batch["choices"] == [choice | {"index": index} for index, choice in enumerate(alone)]
    assert server.complete([[*b"one"], [*b"three"]], **body)["choices"] == batch["choices"]
    counts = [batch["usage"][f"{part}_tokens"] for part in ("prompt", "completion", "total")]
    assert counts == [8, 64, 72]


def test_concurrent_requests_get_the_answers_they_get_alone(server):
    def answer(seed):
        return first(server, "shared " * 9 + str(seed), seed=seed, max_tokens=60, logprobs=1)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(answer, range(8)))
    server.post("/reset_prefix_cache")
    assert together == list(map(answer, range(8)))


@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_across_tokens(server, keep):
    text = first(server, **LETTERS)["text"]
    stop = text[5:9]
    choice = first(server, stop=stop, include_stop_str_in_output=keep, **LETTERS)
    assert choice["text"] == text[: 9 if keep else 5]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert len(choice["token_ids"]) == 9


def test_the_start_of_a_stop_string_is_sent_when_the_reply_ends(server):
    choice = first(server, stop="aaab", max_tokens=3, **only(97))
    assert (choice["text"], choice["finish_reason"]) == ("aaa", "length")


def test_characters_of_several_tokens(server):
    body = {"prompt": "Hi", "max_tokens": 200, "temperature": 100, **only(*"é".encode())}
    body |= {"top_k": 2}
    choice = first(server, **body)
    assert choice["text"] == bytes(choice["token_ids"]).decode(errors="replace")
    (stopped,), _ = streamed(server, "/v1/completions", stop="éé", **body)
    assert stopped["text"] == choice["text"][: choice["text"].index("éé")]


def test_end_tokens(server):
    ended = first(server, **only(END))
    assert (ended["text"], ended["token_ids"]) == ("", [END])
    assert (ended["finish_reason"], ended["stop_reason"]) == ("stop", None)
    assert first(server, min_tokens=3, **only(END))["token_ids"].index(END) == 3
    body = {"ignore_eos": True, "max_tokens": 2, **only(END)}
    assert first(server, **body)["text"] == ""
    assert first(server, skip_special_tokens=False, **body)["text"] == "<|end|><|end|>"
    chosen = first(server, stop_token_ids=[97], **only(97))
    assert (chosen["text"], chosen["stop_reason"]) == ("", 97)


def test_a_token_that_the_tokenizer_lacks_has_no_text(server):
    choice = first(server, max_tokens=2, logprobs=1, **only(300))
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("", ["", ""])


def test_echo_scores_a_reply_as_it_was_generated(server):
    reply = first(server, "aé", logprobs=3, **LETTERS)
    server.post("/reset_prefix_cache")
    text = "aé" + reply["text"]
    scored = first(server, text, echo=True, logprobs=3, prompt_logprobs=2, max_tokens=0)
    assert (scored["text"], scored["finish_reason"]) == (text, "length")
    logprobs = scored["logprobs"]
    assert logprobs["tokens"][:3] == ["a", "bytes:\\xc3", "bytes:\\xa9"]
    assert logprobs["text_offset"] == [0, 1, 1, *range(2, 18)]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for column in ("tokens", "token_logprobs", "top_logprobs"):
        assert logprobs[column][3:] == reply["logprobs"][column]

    nothing, *listed = scored["prompt_logprobs"]
    assert nothing is None
    rows = zip(listed, text.encode()[1:], logprobs["token_logprobs"][1:], strict=True)
    for entries, token, logprob in rows:
        assert entries[str(token)]["logprob"] == logprob
        assert {e["rank"] for e in entries.values()} == {1, 2, entries[str(token)]["rank"]}


def test_logprobs_are_the_models_own(server):
    body = {"max_tokens": 1, "logprobs": 3}
    plain = first(server, temperature=0, **body)["logprobs"]["top_logprobs"][0]
    bent = first(server, temperature=5, repetition_penalty=2, **only(97), **body)
    assert bent["text"] == "a"
    assert plain.items() <= bent["logprobs"]["top_logprobs"][0].items()


def test_chat_is_a_completion_of_the_rendered_template(server):
    body = {"max_tokens": 30, "seed": 2, "return_token_ids": True, "prompt_logprobs": 0}
    chat = server.post("/v1/chat/completions", messages=HELLO, logprobs=True, **body)
    prompt = [START, *b"user\nHello", END, 10, START, *b"assistant\n"]
    plain = server.complete(prompt, logprobs=0, **body)["choices"][0]
    assert chat["prompt_token_ids"] == prompt
    assert chat["prompt_logprobs"] == plain["prompt_logprobs"]
    (choice,) = chat["choices"]
    assert choice["message"] == {"role": "assistant", "content": plain["text"], "refusal": None}
    entries = choice["logprobs"]["content"]
    assert [entry["logprob"] for entry in entries] == plain["logprobs"]["token_logprobs"]
    for entry, token in zip(entries, plain["token_ids"], strict=True):
        assert token > 255 or entry["bytes"] == [token]


def test_chat_fills_the_context_unless_limited(server):
    def usage(**body):
        return server.post("/v1/chat/completions", messages=HELLO, **LETTERS, **body)["usage"]

    assert usage()["total_tokens"] == 1024
    assert usage(max_tokens=9, max_completion_tokens=4)["completion_tokens"] == 4


@pytest.mark.parametrize(("keep", "length"), [(5, 5), (-1, 1020)])
def test_truncation_keeps_the_end(server, keep, length):
    text = "0123456789" * 2000
    choice = first(server, text, truncate_prompt_tokens=keep, max_tokens=4)
    assert choice["prompt_token_ids"] == [*text.encode()[-length:]]


def test_nulls_defaults_and_unknown_fields_change_nothing(server):
    extras = dict.fromkeys(["n", "stop", "stream", "stream_options", "logprobs", "max_tokens"])
    extras |= {"tools": [], "response_format": {"type": "text"}, "user": "u", "x-router": {"a": 1}}
    assert first(server, seed=1, **extras) == first(server, seed=1)
