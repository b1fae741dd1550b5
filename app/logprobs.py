"""The three shapes of log-probabilities: completions', chat's, and vLLM's `prompt_logprobs`."""

import codecs
from collections.abc import Sequence

from kvlens.app.answers import Json
from kvlens.app.vocabulary import Vocabulary
from kvlens.engine.request import Score


class CompletionLogprobs:
    """For one choice. It keeps count of where in the choice's text the next token starts."""

    def __init__(self, vocabulary: Vocabulary, alternatives: int, skip_special: bool) -> None:
        self._piece, self._ranks = vocabulary.piece, tuple(range(alternatives))
        self._hidden = vocabulary.special if skip_special else {}
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._offset = 0
        self._columns = self._empty()

    def add_prompt(self, tokens: Sequence[int], scores: Sequence[Score], text: str) -> None:
        offset, offsets = 0, self._columns["text_offset"]
        for data in self._add(tokens, [None, *scores]):
            offsets.append(offset)
            piece = self._decode(data)
            # The tokenizer may have added a token, or a space, that the text does not have.
            if text.startswith(piece, offset):
                offset += len(piece)
            elif text.startswith(bare := piece.removeprefix(" "), offset):
                offset += len(bare)
        self._decode(b"", True)
        self._offset = len(text)

    def add_generated(self, tokens: Sequence[int], scores: Sequence[Score]) -> None:
        for token, data in zip(tokens, self._add(tokens, scores), strict=True):
            self._columns["text_offset"].append(self._offset)
            if token not in self._hidden:
                self._offset += len(self._decode(data))

    def take(self) -> Json:
        columns, self._columns = self._columns, self._empty()
        return columns

    def _add(self, tokens: Sequence[int], scores: Sequence[Score | None]) -> list[bytes]:
        """All columns but the offsets, for which it returns each token's bytes."""
        pieces = list(map(self._piece, tokens))
        names = [name for name, _ in pieces]
        self._columns["tokens"] += names
        self._columns["token_logprobs"] += [score and score.logprob for score in scores]
        self._columns["top_logprobs"] += map(self._top, names, scores)
        return [data for _, data in pieces]

    def _top(self, name: str, score: Score | None) -> Json | None:
        """Of tokens with one name, the likeliest stands."""
        if score is None:
            return None
        logprob, _, ids, logprobs = score
        top: Json = {}
        for rank in self._ranks[: len(ids)]:
            top.setdefault(self._piece(ids[rank])[0], logprobs[rank])
        top.setdefault(name, logprob)
        return top

    @staticmethod
    def _empty() -> Json:
        return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def chat_logprobs(vocabulary: Vocabulary, tokens: Sequence[int], scores: Sequence[Score]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        name, data = vocabulary.piece(token)
        return {"token": name, "logprob": logprob, "bytes": list(data)}

    content = [
        entry(token, score.logprob)
        | {"top_logprobs": list(map(entry, score.top_ids, score.top_logprobs))}
        for token, score in zip(tokens, scores, strict=True)
    ]
    return {"content": content, "refusal": None}


def prompt_logprobs(
    vocabulary: Vocabulary, tokens: Sequence[int], scores: Sequence[Score], alternatives: int
) -> list[Json | None]:
    def entries(token: int, score: Score) -> Json:
        top = zip(score.top_ids, score.top_logprobs, range(1, alternatives + 1), strict=False)
        return {
            str(id): {"logprob": logprob, "rank": rank, "decoded_token": vocabulary.piece(id)[0]}
            for id, logprob, rank in ((token, score.logprob, score.rank), *top)
        }

    return [None, *map(entries, tokens[1:], scores)]
