"""A recurrent model with an EAGLE head, over HTTP."""

import subprocess

import pytest

from support.heads import tiny_head
from support.server import COMMAND, byte_model, events, serving

DOCUMENT = "A document that several questions are asked about. " * 8


@pytest.fixture(scope="module")
def hybrid_server():
    flags = "--speculator", tiny_head("granite"), "--num-speculative-tokens", "3"
    with serving(byte_model("granite"), *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(hybrid_server):
    hybrid_server.post("/reset_prefix_cache")
    yield hybrid_server
    assert hybrid_server.get("/v1/cache/audit") == {"ok": True, "problems": []}


def cached(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_group_is_shown(server):
    server.complete(DOCUMENT, max_tokens=5, ignore_eos=True)
    stats = server.get("/v1/cache")
    groups = {group["name"]: group for group in stats["groups"]}
    assert list(groups) == ["kv", "recurrent", "hidden", "draft"]
    assert groups["kv"]["cached_pages"] == stats["blocks"]["cached"] == 26
    # At an interval, the prompt's end and the reply's end.
    assert (groups["recurrent"]["kind"], groups["recurrent"]["cached_pages"]) == ("state", 3)
    assert sum(group["used_bytes"] for group in groups.values()) == stats["bytes"]["cached"]
    with_state = [b["depth"] for b in server.listed("blocks") if "recurrent" in b["groups"]]
    assert with_state == [15, 25]


def test_a_lookup_foretells_a_missing_checkpoint(server):
    server.complete(DOCUMENT + "What?", max_tokens=1)
    for question, reason in (("Who?", "no_checkpoint"), ("How?", "new")):
        found = server.post("/v1/cache/lookup", prompt=DOCUMENT + question)
        assert found["miss"]["reason"] == reason
        assert cached(server.complete(DOCUMENT + question)) == found["cached_tokens"]
    assert found["cached_tokens"] == len(DOCUMENT)
    miss = server.listed("requests", reason="no_checkpoint")[0]["miss"]
    assert miss["group"] == "recurrent" and "recurrent" in miss["advice"]
    for fields in ({"max_tokens": 0}, {"max_tokens": 2}):
        body = {"prompt": DOCUMENT[:300], **fields}
        found = server.post("/v1/cache/lookup", **body)
        assert found["cached_tokens"] == cached(server.post("/v1/completions", **body))
        assert found["cached_tokens"] == (256 if fields["max_tokens"] else 300)


def test_a_chat_resumes_before_a_generation_prompt_that_is_rewritten(server):
    messages = [{"role": "user", "content": DOCUMENT}]
    options = {"max_tokens": 4, "chat_template_kwargs": {"opening": "<think>"}}
    server.post("/v1/chat/completions", messages=messages, **options)
    before = server.post("/tokenize", messages=messages, add_generation_prompt=False)["count"]
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    assert cached(server.post("/v1/chat/completions", messages=messages, **options)) == before


def test_a_pin_counts_its_state(server):
    pin = server.post("/v1/cache/pins", prompt=DOCUMENT[:32])
    groups = {group["name"]: group for group in server.get("/v1/cache")["groups"]}
    assert (groups["kv"]["pinned_pages"], groups["recurrent"]["pinned_pages"]) == (2, 1)
    assert pin["blocks"] > 2


def test_drafts_are_streamed_and_counted(server):
    body = {"prompt": "Go", "max_tokens": 60, "seed": 1, "logprobs": 0, "stream": True}
    body |= {"logit_bias": dict.fromkeys(map(str, b"abcdefgh"), 30), "return_token_ids": True}
    before = server.metrics()
    replies = [events(server.http.post("/v1/completions", json=body)) for _ in range(2)]
    first, second = (
        [token for chunk in reply for token in chunk["choices"][0]["token_ids"]]
        for reply in replies
    )
    assert first == second and len(first) == 60
    grown = {name: value - before[name] for name, value in server.metrics().items()}
    drafts, drafted, accepted, by_place = (
        grown[f"vllm:spec_decode_num_{name}_total"]
        for name in ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
    )
    assert 0 < drafts < drafted and 0 < accepted == by_place < drafted
    assert grown["kvlens_followed_tokens_total"] == 59


def test_a_folder_that_is_no_head_is_refused_in_one_line(tmp_path):
    command = [*COMMAND, byte_model(), "--port", "0", "--speculator", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "--speculator takes auto, off, ngram, or an EAGLE-3 head" in result.stderr
