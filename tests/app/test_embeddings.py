import base64

import numpy as np
import pytest

from support.server import refusal

TEXTS = ["The quick brown fox jumps over the lazy dog.", "Hi"]


def vectors(server, given=TEXTS, **body):
    data = server.post("/v1/embeddings", input=given, **body)["data"]
    assert [item["index"] for item in data] == [*range(len(data))]
    return [item["embedding"] for item in data]


@pytest.mark.parametrize(("body", "pooling"), [({}, "mean"), ({"pooling": "last"}, "last")])
def test_a_vector_is_the_pooled_hidden_states_at_length_one(server, body, pooling):
    data = server.post("/v1/hidden_states", prompt=TEXTS, pooling=pooling)["data"]
    pooled = [item["hidden_states"]["-1"] for item in data]
    assert vectors(server, use_activation=False, **body) == pooled
    expected = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(server, **body), expected, rtol=1e-6)


def test_every_form_of_input_and_output_gives_the_same_bits(server):
    cold = vectors(server, cache_write=False)
    ids = [[*text.encode()] for text in TEXTS]
    assert vectors(server, TEXTS[0]) + vectors(server, TEXTS[1]) == cold
    assert vectors(server, ids, allow_token_ids=True) == cold
    assert vectors(server, ids[1], allow_token_ids=True) == cold[1:]
    assert vectors(server, dimensions=len(cold[0]), user="u", encoding_format=None) == cold
    assert vectors(server, "Oh. Hi", truncate_prompt_tokens=2) == cold[1:]
    packed = vectors(server, encoding_format="base64")
    assert [np.frombuffer(base64.b64decode(data), "<f4").tolist() for data in packed] == cold


def test_messages_end_with_the_last_of_them(server):
    rendered = vectors(server, "<|start|>user\nHi<|end|>\n")
    assert vectors(server, None, messages=[{"role": "user", "content": "Hi"}]) == rendered


def test_hits_are_reported_and_counted(salted):
    def cached(**body):
        usage = salted.post("/v1/embeddings", input=TEXTS, **body)["usage"]
        assert usage["prompt_tokens"] == usage["total_tokens"] == 46
        return usage["prompt_tokens_details"]["cached_tokens"]

    before = salted.get("/v1/cache")
    assert [cached(cache_write=False), cached(), cached(), cached(cache_salt="s")] == [0, 0, 46, 0]
    after = salted.get("/v1/cache")
    counts = [after[name] - before[name] for name in ("requests", "queried_tokens", "hit_tokens")]
    assert counts == [4, 4 * 46, 46]
    assert {request["route"] for request in salted.listed("requests")} == {"/v1/embeddings"}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": [1, 2]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [0]}, "input", "allow_token_ids"),
        ({"input": [[1, 2], [3]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [-1], "allow_token_ids": True}, "input", "input has a token id outside"),
        ({"input": [[2**40]], "allow_token_ids": True}, "input", "input has a token id outside"),
        *(({"input": x}, "input", "input has no tokens") for x in ("", [], [[]], ["a", ""])),
        ({"input": ["a"] * 2049}, "input", "the limit is 2048"),
        ({"input": "a" * 1025}, "input", "This model's maximum context length is 1024 tokens"),
        ({"input": ["a", 1]}, "input", "Input should be"),
        ({"prompt": "a"}, "input", "Give either input or messages"),
        ({"input": "a", "dimensions": 8}, "dimensions", "not supported"),
        ({"input": "a", "pooling": "none"}, "pooling", "'mean' or 'last'"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format", "'float' or 'base64'"),
    ],
)
def test_refusals(server, body, param, words):
    error = refusal(server.http.post("/v1/embeddings", json=body))
    assert error["param"] == param
    assert words in error["message"]
