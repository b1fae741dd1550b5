"""Grammars, on llguidance: which tokens may come next. Both processes use it."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

from kvlens.errors import GrammarError

Mask = NDArray[np.uint8]  # a bit for each token, lowest first: set if it is allowed
END = "<|end of grammar|>"
COMPILED_GRAMMARS = 32  # that are kept


class Grammars:
    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self._json, self.vocab_size = tokenizer_json, vocab_size
        self._compiler = ThreadPoolExecutor(2, "grammar")  # a large one can take a second
        self.compile = lru_cache(COMPILED_GRAMMARS)(self._compile)

    def check(self, grammar: str) -> str | None:
        """Why it cannot be used, if so."""
        return self._matcher(grammar).get_error() or None

    def constraint(self, grammar: str, end_tokens: frozenset[int]) -> "Constraint":
        return Constraint(self, grammar, end_tokens)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        """Its end token is one that is never drawn, since each request has its own."""
        tokenizer = Tokenizer.from_str(self._json)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.add_special_tokens([END])
        (end,) = tokenizer.encode(END, add_special_tokens=False).ids
        return LLTokenizer(tokenizer.to_str(), max(self.vocab_size, end + 1), end)

    def _compile(self, grammar: str) -> Future[LLMatcher]:
        return self._compiler.submit(self._matcher, grammar)

    def _matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # some faults show only here
        return matcher


class Constraint:
    """One sequence's place in its grammar. Use it only once `compiled` is done."""

    def __init__(self, grammars: Grammars, grammar: str, end_tokens: frozenset[int]) -> None:
        self._grammars, self._end_tokens = grammars, end_tokens
        self.compiled = grammars.compile(grammar)

    @cached_property
    def _matcher(self) -> LLMatcher:
        return self.compiled.result().deep_copy()

    def masks(self, drafts: list[int]) -> list[Mask]:
        """For the next token, and for the one after each draft."""
        masks = [self._mask(self._matcher)]
        ahead = self._matcher.deep_copy() if drafts else self._matcher
        for token in drafts:
            ahead.consume_token(
                token
            )  # if it may not come, it is rejected, and no later row counts
            masks.append(self._mask(ahead))
        return masks

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        return self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> bool:
        """True if nothing may follow it."""
        self._matcher.consume_token(token)
        self.check()
        return self._matcher.is_stopped()

    def check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error().partition("\n")[0][:300])

    def _mask(self, matcher: LLMatcher) -> Mask:
        mask = np.frombuffer(bytearray(matcher.compute_bitmask()), np.uint8)
        own_end = self._grammars.tokenizer.eos_token
        mask[own_end // 8] &= 255 - (1 << own_end % 8)
        for token in self._end_tokens if matcher.is_accepting() else ():
            mask[token // 8] |= 1 << token % 8
        return mask[: -(-self._grammars.vocab_size // 8)]
