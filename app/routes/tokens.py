import asyncio

from fastapi import APIRouter, Request, Response

from kvlens.app.answers import json_response
from kvlens.app.schemas import DetokenizeBody, TokenizeBody
from kvlens.app.service import Call

router = APIRouter(tags=["Tokens"])


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, http: Request) -> Response:
    """The tokens of a prompt, or of messages after the chat template."""
    service = Call(http, body).service
    (prompt,) = await service.prompter.tokenize(body)
    names = map(service.vocabulary.backend.id_to_token, prompt.tokens)
    return json_response(
        {
            "count": len(prompt.tokens),
            "max_model_len": service.engine.info.max_tokens,
            "tokens": prompt.tokens,
            "token_strs": list(names) if body.return_token_strs else None,
        }
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, http: Request) -> Response:
    """The text of some tokens, special ones included."""
    service = Call(http, body).service
    service.prompter.check_tokens(body.tokens, "tokens")
    (text,) = await asyncio.to_thread(service.vocabulary.backend.decode_batch, [body.tokens], False)
    return json_response({"prompt": text})


@router.get("/tokenizer_info")
async def tokenizer_info(http: Request) -> Response:
    """The tokenizer's class and special tokens, and the chat template in use."""
    service = Call(http).service
    tokenizer = service.vocabulary.pretrained
    # Every name is listed, null or not: lm-evaluation-harness looks for `eos_token`.
    special = dict.fromkeys(tokenizer.SPECIAL_TOKENS_ATTRIBUTES) | tokenizer.special_tokens_map
    return json_response(
        {
            "tokenizer_class": type(tokenizer).__name__,
            **special,
            "model_max_length": service.engine.info.max_tokens,
            "chat_template": service.prompter.template.source,
        }
    )
