import asyncio
from typing import Annotated, ClassVar, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field

from kvlens.app.answers import Json, as_float32, check_hidden_size, json_response
from kvlens.app.body import unsupported
from kvlens.app.errors import ApiError
from kvlens.app.routes.hidden_states import collect, encoded
from kvlens.app.schemas import PromptBody, Prompts
from kvlens.app.service import Call
from kvlens.app.translation import Refused, RefusingBody, renaming
from kvlens.engine.request import HiddenQuery, Rows

router = APIRouter(tags=["Inference"])

FOREIGN_IDS = (
    "input has token ids, which are refused because clients often make them with another model's "
    "tokenizer. Send text: in LangChain, pass check_embedding_ctx_length=False to "
    "OpenAIEmbeddings. If the ids are this model's own, set allow_token_ids to true."
)


class EmbeddingsBody(PromptBody, RefusingBody):
    refused: ClassVar[Refused] = {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "normalize": (True,),
        "padding": ("do_not_pad",),
    }
    advice: ClassVar[dict[str, str]] = {"normalize": "Set use_activation to false."}

    prompt: Prompts | None = Field(None, alias="input")
    add_generation_prompt: bool | None = False
    allow_token_ids: bool = Field(False, description="Says that any ids are this model's own.")
    pooling: Literal["mean", "last"] = "mean"
    use_activation: bool = Field(True, description="Scale each vector to length 1.")
    dimensions: Annotated[int, Field(ge=1)] | None = Field(None, description="The model's width.")
    encoding_format: Literal["float", "base64"] = "float"

    def check(self, width: int) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError("Give either input or messages.", "input")
        if self.dimensions not in (None, width):
            why = f"This model's vectors have {width}, and were not trained to be cut short."
            raise unsupported("dimensions", why)
        first = self.prompt[0] if self.prompt else None
        has_ids = isinstance(first, int) or (isinstance(first, list) and first)
        if has_ids and not self.allow_token_ids:
            raise ApiError(FOREIGN_IDS, "input")


@router.post("/v1/embeddings")
async def create_embedding(body: EmbeddingsBody, http: Request) -> Response:
    """Each input's final hidden states, pooled, and from the cache as far as it goes."""
    call = Call(http, body)
    info = call.service.engine.info
    body.check(info.width)
    with renaming({"prompt": "input"}):
        prompts = await call.service.prompter.prompts(body)
    advice = "Send fewer inputs, or use base64."
    check_hidden_size(len(prompts) * info.width, body.encoding_format == "float", "input", advice)
    queries = [HiddenQuery((info.layers,), body.pooling)] * len(prompts)
    head, results = await collect(call, "embd", body, prompts, queries)
    data = await asyncio.to_thread(_data, [result[info.layers] for result in results], body)
    return json_response(head | {"data": data})


def _data(vectors: list[Rows], body: EmbeddingsBody) -> list[Json]:
    data = []
    for index, rows in enumerate(vectors):
        vector = as_float32(rows).astype(np.float64)
        if body.use_activation:
            vector /= np.sqrt(np.square(vector).sum()) or 1
        embedding = encoded(vector.astype(np.float32), body.encoding_format)
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    return data
