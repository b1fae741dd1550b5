"""From a request's body to prompts that the engine is known to be able to run."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from kvlens.app import limits
from kvlens.app.chat_template import ChatTemplate
from kvlens.app.errors import ApiError
from kvlens.app.schemas import PromptBody
from kvlens.app.structured.plan import Start
from kvlens.app.structured.replies import Replies
from kvlens.app.vocabulary import Vocabulary
from kvlens.cache.tree import common_length
from kvlens.engine.config import EngineInfo


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str | None  # as the caller gave it, if that is what the tokens say
    generation_tokens: int = 0  # in a chat, after the last message; counted only for checkpoints
    start: Start = Start.TURN  # of a chat's reply


class Prompter:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate, info: EngineInfo) -> None:
        self._vocabulary, self.template, self._info = vocabulary, template, info
        self.replies = Replies(vocabulary, template.can, info.vocab_size)

    async def prompts(self, body: PromptBody) -> list[Prompt]:
        """Each is not empty, and fits in the context with its output."""
        output = 1 if body.output_tokens is None else body.output_tokens
        keep = body.truncate_prompt_tokens
        if keep == 0:
            raise ApiError(
                "truncate_prompt_tokens must be -1, or above 0.", "truncate_prompt_tokens"
            )
        if keep == -1:
            keep = max(self._info.max_tokens - output, 1)
        prompts = await self.tokenize(body, refuse_long=keep is None)
        for index, prompt in enumerate(prompts):
            if keep is not None and len(prompt.tokens) > keep:
                prompt = prompts[index] = replace(prompt, tokens=prompt.tokens[-keep:], text=None)
            length = len(prompt.tokens)
            if not length:
                raise ApiError(f"{body.source} has no tokens.", body.source)
            if length + output > self._info.max_tokens:
                parts = f"{length} in the prompt, {output} for the completion"
                raise self._too_long(f"you requested {length + output} tokens ({parts})", body)
        return prompts

    async def tokenize(self, body: PromptBody, refuse_long: bool = False) -> list[Prompt]:
        if body.source == "messages":
            return [await asyncio.to_thread(self._chat, body, refuse_long)]
        for name in ("tools", "reasoning_effort"):
            if getattr(body, name):
                raise ApiError(f"{name} goes with messages, not with a prompt.", name)
        given: Any = body.prompt
        single = isinstance(given, str) or not given or isinstance(given[0], int)
        batch = [given] if single else given
        if len(batch) > limits.SEQUENCES:
            raise ApiError(
                f"prompt has {len(batch)} prompts; the limit is {limits.SEQUENCES}.", "prompt"
            )
        if not isinstance(batch[0], str):
            for tokens in batch:
                self.check_tokens(tokens, "prompt")
            return [Prompt(tokens, None) for tokens in batch]
        if refuse_long:
            self._check_characters(max(batch, key=len), body)
        add_special = body.add_special_tokens is not False
        encoded = await asyncio.to_thread(self._vocabulary.encode, batch, add_special)
        return [self._checked(*pair, body) for pair in zip(encoded, batch, strict=True)]

    def check_tokens(self, tokens: Collection[int], param: str) -> None:
        size = self._info.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise ApiError(
                f"{param} has a token id outside the vocabulary, 0 to {size - 1}.", param
            )

    def _chat(self, body: PromptBody, refuse_long: bool) -> Prompt:
        text = self.template.render(body)
        if refuse_long:
            self._check_characters(text, body)
        tokens = self.template.encode(text, bool(body.add_special_tokens))
        prompt = replace(self._checked(tokens, None, body), start=self.template.start(text, body))
        if not self._info.checkpoint_blocks:
            return prompt
        shared = common_length(text, self.template.render(body, messages_only=True))
        ending = self.template.encode(text[shared:], False)
        return replace(prompt, generation_tokens=len(ending))

    def _checked(self, tokens: list[int], text: str | None, body: PromptBody) -> Prompt:
        self.check_tokens(tokens, body.source)  # a tokenizer may know tokens that its model lacks
        return Prompt(tokens, text)

    def _check_characters(self, text: str, body: PromptBody) -> None:
        """Refuse what cannot fit, without spending seconds on tokenising it."""
        least = len(text) // self._vocabulary.longest_token
        if least > self._info.max_tokens:
            raise self._too_long(f"your prompt has at least {least} tokens", body)

    def _too_long(self, detail: str, body: PromptBody) -> ApiError:
        limit = f"This model's maximum context length is {self._info.max_tokens} tokens"
        return ApiError(f"{limit}. However, {detail}.", body.source, code="context_length_exceeded")
