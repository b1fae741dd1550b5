import base64

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from support.server import byte_model

TEXT = "The quick brown fox jumps over the lazy dog."


def ask(server, prompt=TEXT, **body):
    return server.post("/v1/hidden_states", prompt=prompt, **body)


def states(server, prompt=TEXT, **body):
    return ask(server, prompt, **body)["data"][0]["hidden_states"]


def cached(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_layers_are_numbered_as_in_transformers(server):
    model = AutoModelForCausalLM.from_pretrained(byte_model(), dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([[*TEXT.encode()]]), output_hidden_states=True).hidden_states
    layers = states(server, layers="all")
    assert list(layers) == ["0", "1", "2", "3"]
    for rows, reference in zip(layers.values(), expected, strict=True):
        assert (torch.tensor(rows) - reference[0]).norm() < 0.03 * reference.norm()  # bfloat16
    assert states(server) == {"-1": layers["3"]}
    names = {"-4": "0", "3": "3", "-1": "3"}
    assert states(server, layers=[-4, 3, -1]) == {a: layers[b] for a, b in names.items()}


@pytest.mark.parametrize(("layers", "hit"), [([-1], 21), ([1, -1], 21), ([2], 0)])
def test_a_hit_gives_the_whole_sequence(server, layers, hit):
    cold = ask(server, layers=layers, cache_write=False)
    server.complete(TEXT[:21], max_tokens=1)
    warm = ask(server, layers=layers)
    assert (cached(cold), cached(warm)) == (0, hit)
    assert warm["data"] == cold["data"]


@pytest.mark.parametrize("layer", [-1, 2])
def test_pooling_and_positions(server, layer):
    def get(**body):
        return states(server, layers=[layer], **body)[str(layer)]

    rows = get()
    assert get(pooling="last") == rows[-1]
    assert get(pooling="mean") == np.mean(rows, axis=0).astype(np.float32).tolist()
    assert get(positions=[20, -1, 3, 20]) == [rows[20], rows[-1], rows[3], rows[20]]


@pytest.mark.parametrize("pooling", ["none", "last", "mean"])
def test_encodings_agree(server, pooling):
    long = TEXT * 10  # its numbers are written in several parts
    body = {"prompt": [long, "Hi"], "layers": [0, 3, -1], "pooling": pooling}
    plain, packed = ask(server, **body), ask(server, encoding_format="base64", **body)
    binary = server.http.post("/v1/hidden_states", json=body | {"encoding_format": "safetensors"})
    tensors = safetensors.torch.load(binary.content)
    assert len(tensors) == 6
    assert [item["token_ids"] for item in plain["data"]] == [[*long.encode()], [*b"Hi"]]
    for index, item in enumerate(plain["data"]):
        for name, rows in item["hidden_states"].items():
            data = base64.b64decode(packed["data"][index]["hidden_states"][name])
            assert data == np.array(rows, "<f4").tobytes()
            assert tensors[f"{index}.{name}"].dtype == torch.bfloat16
            assert tensors[f"{index}.{name}"].equal(torch.tensor(rows).bfloat16())


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("/v1/completions", {"prompt": TEXT}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": TEXT}]}),
    ],
)
def test_a_reply_has_a_row_for_each_token(server, path, source):
    (prompt,) = server.post("/v1/hidden_states", **source)["data"]
    body = {"n": 2, "seed": 1, "max_tokens": 5, "return_token_ids": True}
    reply = server.post(path, return_hidden_states=True, **source, **body)
    assert cached(reply) == len(prompt["token_ids"])
    for choice in reply["choices"]:
        server.post("/reset_prefix_cache")
        cold = states(server, prompt["token_ids"] + choice["token_ids"])
        assert choice["hidden_states"] == cold["-1"]
