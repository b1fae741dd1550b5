"""Where in a prompt to save windows and states: the places at which another is likely to resume.

The cache adds reply ends, and intervals.
"""

import re

from tokenizers import Tokenizer

from kvlens.engine.request import Request

SEARCHED_TOKENS = 32
BREAK = re.compile(r"[\n.:?!]\s*$")


def prompt_marks(request: Request) -> list[int]:
    """Its end, and the end of its last message: a template may rewrite what follows that."""
    return [len(request.prompt), request.messages_length]


def branch_marks(tokens: list[int], shared: int, tokenizer: Tokenizer | None) -> list[int]:
    """Where two prompts part, and the start of that sentence: two questions on a document may
    begin alike, and a third otherwise."""
    if tokenizer is not None and shared < len(tokens):
        for length in range(shared, max(shared - SEARCHED_TOKENS, 0), -1):
            if BREAK.search(tokenizer.decode(tokens[max(length - 2, 0) : length], False)):
                return [shared, length]
    return [shared]
