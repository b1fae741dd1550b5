"""A model's tokens: text to ids, ids to text and bytes, and those that end a reply."""

import codecs
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvlens.app.generation_config import end_tokens
from kvlens.errors import ConfigError

BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend: Tokenizer = self.pretrained.backend_tokenizer
        except Exception as error:
            # transformers checks config.json on the way, so the fault may be in either.
            raise ConfigError(
                f"Cannot load config.json or the tokenizer in {folder}: {error}"
            ) from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.json: str = self.backend.to_str()
        added = self.backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {token: each.content for token, each in added.items()}
        self.special = {token: name for token, name in self.added.items() if added[token].special}
        if self.backend.get_vocab_size() <= len(self.added):
            raise ConfigError(f"{folder} has no tokenizer files.")
        self.longest_token = max(map(len, self.backend.get_vocab()))  # in characters, or more
        self.end_tokens = end_tokens(folder, self.pretrained.eos_token_id)
        self._byte_level = "ByteLevel" in repr(self.backend.decoder)
        self.piece = cache(self._piece)
        self._data = cache(lambda token: self._piece(token)[1])

    def encode(self, texts: list[str], add_special: bool) -> list[list[int]]:
        """Releases the GIL while it works."""
        return _ids(self.backend, texts, add_special)

    def plain_encoder(self, names: Collection[str]) -> Callable[[list[str]], list[list[int]]]:
        """An `encode` that spells out special tokens, and the added tokens with these names."""
        backend = Tokenizer.from_str(self.json)
        backend.add_special_tokens([name for name in self.added.values() if name in names])
        backend.encode_special_tokens = True
        return lambda texts: _ids(backend, texts, False)

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self.backend.decode(tokens, skip_special_tokens=False)
        return text

    def data(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self._data, tokens))

    def offsets(self, tokens: Sequence[int]) -> NDArray[np.int64]:
        """Where each token starts in their `data`, and then where the last ends."""
        return np.cumsum([0, *map(len, map(self._data, tokens))], dtype=np.int64)

    def text(self, tokens: Iterable[int]) -> str:
        """To show part of a sequence: unlike `decode`, it keeps a first space."""
        return self.data(tokens).decode(errors="replace")

    def texts(self, parts: Iterable[Sequence[int]]) -> list[str]:
        """Of consecutive parts. A character that spans two goes with the second."""
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        return [decode(self.data(part)) for part in parts]

    def _piece(self, token: int) -> tuple[str, bytes]:
        """A token's name and bytes. Part of a character is named as OpenAI does: `bytes:\\xe2`."""
        symbol = self.backend.id_to_token(token) or ""  # an embedding may have spare rows
        if token in self.added:
            data = symbol.encode()
        elif self._byte_level:
            data = bytes(BYTE_OF_CHARACTER[character] for character in symbol)
        elif re.fullmatch("<0x[0-9A-F]{2}>", symbol):
            data = bytes.fromhex(symbol[3:5])
        else:
            data = symbol.replace("\u2581", " ").encode()
        try:
            return data.decode(), data
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def _ids(backend: Tokenizer, texts: list[str], add_special: bool) -> list[list[int]]:
    return [e.ids for e in backend.encode_batch_fast(texts, add_special_tokens=add_special)]
