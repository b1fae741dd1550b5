"""Real weights, through the official client."""

import asyncio
from typing import Literal

import numpy as np
import openai
import pytest
from pydantic import BaseModel
from transformers import AutoTokenizer

from support.checkpoints import SMOL, real
from support.server import serving

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": SMOL, "temperature": 0}

# The client marks the completions route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Capital(BaseModel):
    """Record a capital."""

    city: Literal["Paris", "Rome"]
    in_europe: bool


TOOL = openai.pydantic_function_tool(Capital)


@pytest.fixture(scope="module")
def smol():
    with serving(SMOL) as server:
        yield server


def test_models(smol):
    assert list(smol.openai.models.list()) == [smol.openai.models.retrieve(SMOL)]
    with pytest.raises(openai.NotFoundError):
        smol.openai.completions.create(model="other", prompt="Hi")


def test_a_conversation_reuses_its_last_turn(smol):
    chat = smol.openai.chat.completions
    reply = chat.create(messages=QUESTION, max_tokens=100, **GREEDY)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    messages = [*QUESTION, choice.message, {"role": "user", "content": "And of Spain?"}]
    usage = chat.create(messages=messages, max_tokens=1, **GREEDY).usage
    assert usage.prompt_tokens_details.cached_tokens == reply.usage.total_tokens - 1


def test_the_stream_helper_rebuilds_the_reply(smol):
    chat = smol.openai.chat.completions
    body = {"messages": QUESTION, "max_tokens": 100, "logprobs": True, "top_logprobs": 2, **GREEDY}
    (whole,) = chat.create(**body).choices
    with chat.stream(**body) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert (streamed.message.role, streamed.message.content) == ("assistant", whole.message.content)
    assert streamed.logprobs.model_dump() == whole.logprobs.model_dump()


def test_characters_split_over_tokens(smol):
    body = {"prompt": "🦊 " * 6 + "🦊", "max_tokens": 12, **GREEDY}
    (choice,) = smol.openai.completions.create(logprobs=0, **body).choices
    assert choice.text.startswith(" 🦊 🦊")
    assert choice.logprobs.tokens[0].startswith("bytes:")
    chunks = smol.openai.completions.create(stream=True, stop="🦊 🦊", **body)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " "


def test_offsets_point_at_their_tokens(smol):
    body = {"prompt": "Café  menu:\n1. Tea", "echo": True, "logprobs": 1, "max_tokens": 4}
    (choice,) = smol.openai.completions.create(**body, **GREEDY).choices
    assert "".join(choice.logprobs.tokens) == choice.text
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text.startswith(token, offset)


def test_messages_are_tokenised_as_by_transformers(smol):
    expected = AutoTokenizer.from_pretrained(real(SMOL)).apply_chat_template(
        QUESTION, add_generation_prompt=True
    )
    assert smol.post("/tokenize", messages=QUESTION)["tokens"] == expected["input_ids"]


def test_a_bad_request_raises_with_its_field(smol):
    with pytest.raises(openai.BadRequestError) as caught:
        smol.openai.chat.completions.create(model=SMOL, messages=QUESTION, top_p=2, stream=True)
    assert caught.value.param == "top_p"


def test_parse(smol):
    reply = smol.openai.chat.completions.parse(messages=QUESTION, response_format=Capital, **GREEDY)
    parsed = reply.choices[0].message.parsed
    assert parsed.city == "Paris"
    with smol.openai.responses.stream(input=QUESTION, text_format=Capital, **GREEDY) as stream:
        assert stream.get_final_response().output_parsed == parsed


def test_a_tool_call_and_its_result(smol):
    chat = smol.openai.chat.completions
    body = {"messages": QUESTION, "tools": [TOOL], **GREEDY}
    once = {"tool_choice": "required", "parallel_tool_calls": False}
    (whole,) = chat.parse(**body, **once).choices
    with chat.stream(**body, **once) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    (call,), (other,) = whole.message.tool_calls, streamed.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)
    assert other.function.arguments == call.function.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "Recorded."}
    body["messages"] = [*QUESTION, whole.message, result]
    assert chat.create(**body, tool_choice="none", max_tokens=4).choices[0].message.content


def test_a_response_goes_back_as_input(smol):
    responses = smol.openai.responses
    first = responses.create(input=QUESTION, **GREEDY)
    assert (first.status, "Paris" in first.output_text) == ("completed", True)
    with responses.stream(input=QUESTION, **GREEDY) as stream:
        texts = [e.snapshot for e in stream if e.type == "response.output_text.delta"]
        assert texts[-1] == stream.get_final_response().output_text == first.output_text
    items = [*QUESTION, *first.output, {"role": "user", "content": "And of Spain?"}]
    usage = responses.create(input=items, max_output_tokens=1, **GREEDY).usage
    assert usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    with pytest.raises(openai.BadRequestError) as caught:
        responses.create(input="Go on.", previous_response_id=first.id, **GREEDY)
    assert caught.value.param == "previous_response_id"


def test_a_function_call_in_a_response(smol):
    body = {"tools": [TOOL], "parallel_tool_calls": False, **GREEDY}
    with smol.openai.responses.stream(input=QUESTION, tool_choice="required", **body) as stream:
        (call,) = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Capital)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Recorded."}
    body |= {"input": [*QUESTION, call, result], "tool_choice": "none", "max_output_tokens": 4}
    assert smol.openai.responses.parse(**body).output_text


def test_embeddings_of_like_texts_lie_closer(smol):
    texts = ["The cat sat on the mat.", "The dog lay on the rug.", "import numpy as np"]
    cat, dog, code = (
        d.embedding for d in smol.openai.embeddings.create(model=SMOL, input=texts).data
    )
    assert np.dot(cat, cat) == pytest.approx(1)
    assert np.dot(cat, dog) > np.dot(cat, code)


def test_the_async_client_gets_the_same_from_every_route_at_once(smol):
    async def chat(client):
        async with client.chat.completions.stream(messages=QUESTION, **GREEDY) as stream:
            return (await stream.get_final_completion()).choices[0].message.content

    async def respond(client):
        async with client.responses.stream(input=QUESTION, **GREEDY) as stream:
            return (await stream.get_final_response()).output_text

    async def complete(client):
        prompt = smol.post("/tokenize", messages=QUESTION)["tokens"]
        chunks = await client.completions.create(prompt=prompt, stream=True, **GREEDY)
        return "".join([chunk.choices[0].text async for chunk in chunks])

    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{smol.url}/v1", api_key="-") as client:
            return await asyncio.gather(chat(client), respond(client), complete(client))

    (choice,) = smol.openai.chat.completions.create(messages=QUESTION, **GREEDY).choices
    assert asyncio.run(ask()) == [choice.message.content] * 3
