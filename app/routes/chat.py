from fastapi import APIRouter, Request, Response

from kvlens.app.generation import Choice, Generation
from kvlens.app.logprobs import chat_logprobs
from kvlens.app.responses import Json
from kvlens.app.schemas import ChatBody
from kvlens.app.service import Call
from kvlens.engine.request import Update

router = APIRouter(tags=["Inference"])


class Chat(Generation):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    @classmethod
    async def prepare(cls, call: Call, body: ChatBody) -> "Chat":
        """Whatever is wrong with the body is refused here."""
        return cls(call, body, await call.service.prompter.prompts(body))

    def describe(self, choice: Choice, update: Update, response: Json) -> Json:
        message: Json = {"content": update.text}
        if update.prefill:
            message = {"role": "assistant", **message, "refusal": None}
            if choice.index == 0:
                response |= self.prompt_fields(choice, update.prefill)
        logprobs = None
        if choice.request.logprobs is not None:
            logprobs = chat_logprobs(self.vocabulary, update.tokens, update.scores)
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, http: Request) -> Response:
    """Reply to a conversation."""
    chat = await Chat.prepare(Call(http, body), body)
    return await chat.respond()
