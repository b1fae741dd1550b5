"""From a request's body to the plan of its reply, and a grammar that the engine can trust."""

import asyncio
import hashlib
from dataclasses import dataclass

from kvlens.app import limits
from kvlens.app.conversation import NamedTool
from kvlens.app.errors import ApiError
from kvlens.app.schemas import ChatBody, GenerationBody
from kvlens.app.structured.abilities import Abilities
from kvlens.app.structured.formats import LLAMA, marker_names
from kvlens.app.structured.forms import Form, text_form
from kvlens.app.structured.json_schema import refusal
from kvlens.app.structured.markers import Markers
from kvlens.app.structured.parser import ReplySyntax
from kvlens.app.structured.plan import ReplyPlan, Start, chosen_tools
from kvlens.app.structured.reply_grammar import ReplyGrammar, as_grammar
from kvlens.app.structured.trial import BYTES, Trials
from kvlens.app.vocabulary import Vocabulary
from kvlens.engine.grammar import Grammars


@dataclass(frozen=True)
class Reply:
    grammar: str | None = None
    syntax: ReplySyntax | None = None  # if it may have more than content

    @property
    def needs_special_tokens(self) -> bool:
        """In the engine's text."""
        return self.syntax is not None and self.syntax.markers.special


class Replies:
    def __init__(self, vocabulary: Vocabulary, can: Abilities, vocab_size: int) -> None:
        self._can, self._grammars = can, Grammars(vocabulary.json, vocab_size)
        self._trials, self._tokenizer_json = Trials(), vocabulary.json
        self._markers = Markers(vocabulary, marker_names(can.calls, can.reasoning))

    async def for_completion(self, body: GenerationBody) -> Reply:
        chosen_tools(body.tool_choice, ())
        return await asyncio.to_thread(self._for_completion, body) if body.formed else Reply()

    async def for_chat(self, body: ChatBody, prompt: list[int], start: Start) -> Reply:
        if body.formed or body.tools:
            return await asyncio.to_thread(self._for_chat, body, prompt, start)
        return self._for_chat(body, prompt, start)

    def _for_completion(self, body: GenerationBody) -> Reply:
        form = text_form(body.response_format, body.structured_outputs)
        return Reply(self._grammar(body, ReplyPlan(formed=form is not None), form))

    def _for_chat(self, body: ChatBody, prompt: list[int], start: Start) -> Reply:
        can, (allowed, required) = self._can, chosen_tools(body.tool_choice, body.tools)
        if start is Start.TEXT and not can.calls.opener:  # a call would start a new message
            if required:
                raise refusal("tool_choice", "This model cannot call a tool in a continued message")
            allowed = []
        bare_calls = can.calls is LLAMA and bool(allowed)
        form = text_form(body.response_format, body.structured_outputs, bare_calls)
        several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool)
        # Made to call, a model that never learnt the form goes on calling until max_tokens.
        several &= can.tools or not required
        plan = ReplyPlan(
            formed=form is not None,
            calls=can.calls,
            reasoning=can.reasoning,
            start=start,
            tools=body.tools,
            allowed=allowed,
            required=required,
            most_calls=limits.CALLS if several else 1,
            seed=hashlib.sha256(repr(prompt).encode()).hexdigest()
            if can.calls.has_ids and allowed
            else "",
        )
        syntax = ReplySyntax(plan, self._markers) if allowed or can.reasoning else None
        return Reply(self._grammar(body, plan, form), syntax)

    def _grammar(self, body: GenerationBody, plan: ReplyPlan, form: Form | None) -> str | None:
        if not (form or plan.tools):
            return None
        for name in ("min_tokens", "ignore_eos"):
            if getattr(body, name) and (form or plan.required):
                reason = "a format or a required call, which decides where the reply ends"
                raise ApiError(f"{name} cannot be used with {reason}.", name)
        grammar = ReplyGrammar(plan, form, self._markers)
        param = form.param if form else "tools"
        if grammar.forms and not self._compiles_quickly(grammar.forms):
            raise refusal(param, f"It takes over {limits.GRAMMAR_SECONDS} s to compile")
        if error := self._grammars.check(grammar.text):
            for part in grammar.forms:
                if own := self._grammars.check(as_grammar("start: @form0", [part])):
                    raise refusal(part.param, f"It cannot be enforced: {own}")
            raise refusal(param, f"It cannot be enforced: {error}")
        return grammar.text

    def _compiles_quickly(self, forms: list[Form]) -> bool:
        options = " | ".join(f"@form{at}" for at in range(len(forms)))
        names_tokens = any("<" in form.grammar.get("lark_grammar", "") for form in forms)
        tokenizer = self._tokenizer_json if names_tokens else BYTES
        return self._trials.compiles_quickly(as_grammar(f"start: {options}", forms), tokenizer)
