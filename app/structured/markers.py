"""Tells a marker's token from text that only spells its name.

Grammars and parsers see such a token as one lone surrogate, which no decoded text has.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from kvlens.app.structured.formats import MARKER
from kvlens.app.vocabulary import Vocabulary


class Markers:
    """Those of a model's formats that are tokens to llguidance. The others are plain text."""

    def __init__(self, vocabulary: Vocabulary, names: Iterable[str]) -> None:
        self.vocabulary, wanted = vocabulary, set(names)
        tokens = [
            token
            for token, name in vocabulary.added.items()
            if name in wanted and (token in vocabulary.special or name.startswith("<"))
        ]
        self.signs = {token: chr(0xD800 + at) for at, token in enumerate(tokens)}
        self.tokens = {sign: token for token, sign in self.signs.items()}
        self.special = not vocabulary.special.keys().isdisjoint(tokens)
        self._by_name = {vocabulary.added[token]: sign for token, sign in self.signs.items()}

    def signed(self, text: str) -> str:
        """A format's text, as the parser will get it."""
        return MARKER.sub(lambda name: self._by_name.get(name[0], name[0]), text)


class MarkerReader:
    """For one reply. If any marker is special, the engine must not skip special tokens."""

    def __init__(self, markers: Markers, skip_special: bool) -> None:
        vocabulary = self._vocabulary = markers.vocabulary
        self._signs = markers.signs
        self._skipped = vocabulary.special if skip_special and markers.special else {}
        self._names = {
            ord(sign): "" if token in self._skipped else vocabulary.added[token]
            for token, sign in markers.signs.items()
        }
        self._run: list[int] = []  # the tokens since the last that is watched for
        self._due: deque[tuple[int, int]] = deque()  # a token, after so many spellings of it
        self._text, self._sent = "", 0  # since the last that was found

    def read(self, tokens: Sequence[int], text: str, final: bool) -> str:
        """The text with signs. It may lag the tokens, as the start of a stop is held back."""
        for token in tokens:
            if token in self._signs or token in self._skipped:
                name = self._vocabulary.piece(token)[1]
                self._due.append((token, self._vocabulary.data(self._run).count(name)))
                self._run = []
            else:
                self._run.append(token)
        self._text += text
        signed: list[str] = []
        while self._due:
            token, spelled = self._due[0]
            added = self._vocabulary.added[token]
            *before, rest = self._text.split(added, spelled + 1)
            if len(before) <= spelled:
                break
            signed += added.join(before)[self._sent :], self._signs.get(token, "")
            self._text, self._sent = rest, 0
            self._due.popleft()
        if final or not self._due:
            signed.append(self._text[self._sent :])
            self._sent = len(self._text)
        return "".join(signed)

    def plain(self, text: str) -> str:
        """For markers that turn out to mark nothing."""
        return text.translate(self._names)
