from fastapi import APIRouter, Request, Response

from kvlens.app.answers import Json
from kvlens.app.generation import Choice, Generation
from kvlens.app.logprobs import CompletionLogprobs
from kvlens.app.prompts import Prompt
from kvlens.app.schemas import CompletionBody
from kvlens.app.service import Call
from kvlens.app.structured.replies import Reply
from kvlens.engine.request import Update

router = APIRouter(tags=["Inference"])


class Completion(Generation):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, call: Call, body: CompletionBody, prompts: list[Prompt], reply: Reply
    ) -> None:
        super().__init__(call, body, prompts, reply)
        self._echo = body.echo
        self._logprobs = [
            CompletionLogprobs(self.vocabulary, body.logprobs, body.skip_special_tokens)
            for _ in range(len(prompts) * body.n)
            if body.logprobs is not None
        ]

    def describe(self, choice: Choice, update: Update, response: Json) -> Json:
        prompt, echoed = choice.prompt, ""
        logprobs = self._logprobs[choice.index] if self._logprobs else None
        if update.prefill and self._echo:
            echoed = self.vocabulary.decode(prompt.tokens) if prompt.text is None else prompt.text
            if logprobs:
                logprobs.add_prompt(prompt.tokens, update.prefill.scores, echoed)
        if logprobs:
            logprobs.add_generated(update.tokens, update.scores)
        fields = {"text": echoed + update.text, "logprobs": logprobs and logprobs.take()}
        return fields | self.prompt_fields(choice, update.prefill) if update.prefill else fields


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, http: Request) -> Response:
    """Continue a prompt, or score it with `echo` and `logprobs`."""
    call = Call(http, body)
    prompts = await call.service.prompter.prompts(body)
    reply = await call.service.prompter.replies.for_completion(body)
    return await Completion(call, body, prompts, reply).respond()
