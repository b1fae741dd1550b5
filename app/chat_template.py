"""Renders messages with the model's chat template. What a message says stays text."""

import inspect
import os
import re
import secrets
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from kvlens.app.errors import ApiError
from kvlens.app.schemas import PromptBody
from kvlens.app.vocabulary import Vocabulary
from kvlens.errors import ConfigError


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, override: str | None) -> None:
        self._vocabulary, self._apply = vocabulary, vocabulary.pretrained.apply_chat_template
        self._source = _models_own(vocabulary) if override is None else _read_template(override)
        self._reserved = {*inspect.signature(self._apply).parameters, "messages", "conversations"}
        specials = sorted(vocabulary.special.values(), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, specials)) or '(?!)'})")
        # Goes inside a special token's name in a caller's text, to tell it from the template's.
        self._mark = secrets.token_hex(16)
        self._try_out()

    def render(self, body: PromptBody, messages_only: bool = False) -> str:
        """Text for `encode`."""
        if self._source is None:
            advice = "Use /v1/completions, or start the server with --chat-template."
            raise ApiError(f"This model has no chat template. {advice}", "messages")
        if reserved := self._reserved.intersection(body.chat_template_kwargs):
            raise ApiError(
                f"chat_template_kwargs may not set {min(reserved)}.", "chat_template_kwargs"
            )
        if body.continue_final_message and body.add_generation_prompt:
            both = "continue_final_message and add_generation_prompt"
            raise ApiError(f"{both} cannot both be true.", "continue_final_message")
        messages = [
            message.model_dump(exclude_none=True) | {"content": message.text}
            for message in body.messages or ()
        ]
        for message in messages:
            if message["role"] == "developer" and "developer" not in self._source:
                message["role"] = "system"
        try:
            text: str = self._apply(
                self._marked(messages),
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=body.add_generation_prompt is not False
                and not (body.continue_final_message or messages_only),
                continue_final_message=body.continue_final_message,
                **self._marked(body.chat_template_kwargs),
            )
            text.encode()
        except Exception as error:  # a template is a program, and can fail in any way
            raise ApiError(f"The chat template refused: {str(error)[:300]}", "messages") from None
        return text

    def encode(self, text: str, add_special: bool) -> list[int]:
        encode = self._vocabulary.encode
        if self._mark not in text:
            return encode([text], add_special)[0]
        parts = self._special.split(text)  # text, special token, text, ...
        plain = [part.replace(self._mark, "") for part in parts[::2]]
        encoded: list[list[int]] = [[]] * len(parts)
        encoded[::2] = encode(plain, False, specials_as_text=True)
        encoded[1::2] = encode(parts[1::2], False)
        return encode([""], add_special)[0] + [token for part in encoded for token in part]

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda name: name[0][0] + self._mark + name[0][1:], value)
        if isinstance(value, list):
            return [self._marked(item) for item in value]
        if isinstance(value, dict):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        return value

    def _try_out(self) -> None:
        """Almost any text is valid Jinja, so the wrong file would go unnoticed."""
        if self._source is None:
            return
        messages = [{"role": "user", "content": self._mark}]
        try:
            text = self._apply(messages, chat_template=self._source, tokenize=False)
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template has an error on line {error.lineno}: {error}"
            ) from None
        except Exception:
            return  # it may well refuse this conversation
        if self._mark not in text.lower():
            raise ConfigError(
                "The chat template leaves out what the user says. "
                "Give --chat-template a Jinja template over `messages`, in UTF-8."
            )


def _models_own(vocabulary: Vocabulary) -> str | None:
    source = vocabulary.pretrained.chat_template
    if isinstance(source, dict):
        source = source.get("default")
    # transformers keeps a file's byte-order mark, which would start every prompt.
    return str(source).removeprefix("\ufeff") if source else None


def _read_template(value: str) -> str:
    """As in vLLM, the value is a file or the template itself."""
    if "{" in value and not os.path.exists(value):  # noqa: PTH110 (Path.exists fails on long names)
        return value
    try:
        return Path(value).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"Cannot read --chat-template as a UTF-8 file: {error}") from None
