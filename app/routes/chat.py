from fastapi import APIRouter, Request, Response

from kvlens.app.answers import Json
from kvlens.app.generation import Choice, Generation
from kvlens.app.logprobs import chat_logprobs
from kvlens.app.prompts import Prompt
from kvlens.app.schemas import ChatBody
from kvlens.app.service import Call
from kvlens.app.structured.reader import ReplyReader
from kvlens.app.structured.replies import Reply
from kvlens.engine.request import Update

router = APIRouter(tags=["Inference"])


class Chat(Generation):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, call: Call, body: ChatBody, prompt: Prompt, reply: Reply) -> None:
        super().__init__(call, body, [prompt], reply)
        self._include_reasoning, syntax = body.include_reasoning, reply.syntax
        self._reasons = bool(syntax and syntax.plan.reasoning)
        self._readers = [
            ReplyReader(syntax, body.skip_special_tokens) for _ in range(body.n) if syntax
        ]

    @classmethod
    async def prepare(cls, call: Call, body: ChatBody) -> "Chat":
        """Whatever is wrong with the body is refused here."""
        prompter = call.service.prompter
        (prompt,) = await prompter.prompts(body)
        reply = await prompter.replies.for_chat(body, prompt.tokens, prompt.start)
        return cls(call, body, prompt, reply)

    def describe(self, choice: Choice, update: Update, response: Json) -> Json:
        reader = self._readers[choice.index] if self._readers else None
        message: Json = reader.read(update) if reader else {"content": update.text}
        if not self._include_reasoning:
            message.pop("reasoning", None)
        if not self._body.stream and "tool_calls" in message:
            message.setdefault("content", None)
            for call in message["tool_calls"]:
                del call["index"]
        if update.prefill:
            message = {"role": "assistant", "content": "", **message, "refusal": None}
            if choice.index == 0:
                response |= self.prompt_fields(choice, update.prefill)
        fields: Json = {"delta" if self._body.stream else "message": message, "logprobs": None}
        if choice.request.logprobs is not None:
            fields["logprobs"] = chat_logprobs(self.vocabulary, update.tokens, update.scores)
        if reader and reader.called and update.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields

    def _usage(self) -> Json:
        usage = super()._usage()
        if self._reasons:
            tokens = sum(reader.reasoning_tokens for reader in self._readers)
            usage["completion_tokens_details"] = {"reasoning_tokens": tokens}
        return usage


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, http: Request) -> Response:
    """Reply to a conversation."""
    chat = await Chat.prepare(Call(http, body), body)
    return await chat.respond()
