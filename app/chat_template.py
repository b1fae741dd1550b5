"""Renders messages with the model's chat template. What a message says stays text."""

import inspect
import os
import re
import secrets
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from kvlens.app.answers import Json
from kvlens.app.errors import ApiError
from kvlens.app.schemas import PromptBody
from kvlens.app.structured.abilities import find_abilities
from kvlens.app.structured.formats import CHANNELS, MARKER, THINK, marker_names
from kvlens.app.structured.json_schema import check_schemas
from kvlens.app.structured.plan import Start
from kvlens.app.structured.transcript import GENERIC_RESULT, Transcript
from kvlens.app.vocabulary import Vocabulary
from kvlens.errors import ConfigError


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, override: str | None) -> None:
        self._vocabulary, self._apply = vocabulary, vocabulary.pretrained.apply_chat_template
        self.source = _models_own(vocabulary) if override is None else _read_template(override)
        self._reserved = {*inspect.signature(self._apply).parameters, "messages", "conversations"}
        # Goes inside a marker's name in a caller's text, to tell it from the template's.
        self._mark = secrets.token_hex(16)
        self._try_out()
        self.can = can = find_abilities(self.source or "", self._trial)
        # Qwen's <tool_call> and <think> shape a chat, yet are not special.
        markers = {*marker_names(can.calls, can.reasoning), *MARKER.findall(GENERIC_RESULT)}
        added = set(vocabulary.added.values())
        named = {*MARKER.findall(self.source or ""), THINK.opener, THINK.closer}
        self._tokens = added & (markers | named)
        self._tokens.update(vocabulary.special.values())
        self._token, self._marker = _any_of(self._tokens), _any_of(self._tokens | markers)

    def render(self, body: PromptBody, messages_only: bool = False) -> str:
        """Text for `encode`."""
        if self.source is None:
            advice = "Use /v1/completions, or start the server with --chat-template."
            raise ApiError(f"This model has no chat template. {advice}", "messages")
        if reserved := self._reserved.intersection(body.chat_template_kwargs):
            raise ApiError(
                f"chat_template_kwargs may not set {min(reserved)}.", "chat_template_kwargs"
            )
        if body.continue_final_message and body.add_generation_prompt:
            both = "continue_final_message and add_generation_prompt"
            raise ApiError(f"{both} cannot both be true.", "continue_final_message")
        last = body.messages[-1] if body.messages else None
        if body.continue_final_message and last and (last.tool_calls or last.role == "tool"):
            reason = "A tool call or result cannot be continued."
            raise ApiError(reason, "continue_final_message")
        check_schemas(
            {
                f"tools[{at}].function.parameters": tool.function.parameters or {}
                for at, tool in enumerate(body.tools)
            }
        )
        variables = self._variables(body)
        thinking = variables.get("enable_thinking") is not False
        try:
            chat = Transcript(body.messages or (), body.tools, self.can, self._marked, thinking)
            text: str = self._apply(
                chat.messages,
                tools=chat.tools,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=body.add_generation_prompt is not False
                and not (body.continue_final_message or messages_only),
                continue_final_message=body.continue_final_message,
                **self._marked(variables),
            )
            text = chat.completed(text)
            text.encode()
        except ApiError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ApiError(f"The chat template refused: {str(error)[:300]}", "messages") from None
        return text

    def start(self, text: str, body: PromptBody) -> Start:
        """Where the reply to this rendering begins."""
        if self.can.reasoning is THINK:
            opened, closed = text.rfind(THINK.opener), text.rfind(THINK.closer)
            # An opener further back is part of the template's instructions.
            if opened > closed and not self._token.search(text, opened + len(THINK.opener)):
                return Start.REASONING
            if text.rstrip().endswith(THINK.closer):
                return Start.ANSWER
        return Start.TEXT if body.continue_final_message else Start.TURN

    def encode(self, text: str, add_special: bool) -> list[int]:
        encode = self._vocabulary.encode
        if self._mark not in text:
            return encode([text], add_special)[0]
        parts = self._token.split(text)  # text, token, text, ...
        plain = [part.replace(self._mark, "") for part in parts[::2]]
        encoded: list[list[int]] = [[]] * len(parts)
        encoded[::2] = self._encode_plain(plain)
        encoded[1::2] = encode(parts[1::2], False)
        return encode([""], add_special)[0] + [token for part in encoded for token in part]

    @cached_property
    def _encode_plain(self) -> Callable[[list[str]], list[list[int]]]:
        return self._vocabulary.plain_encoder(self._tokens)

    def _variables(self, body: PromptBody) -> Json:
        """The caller's, with what `reasoning_effort` means to this template."""
        can, effort, given = self.can, body.reasoning_effort, body.chat_template_kwargs
        if effort is None:
            return given
        implied: Json = {"reasoning_effort": effort} if can.effort else {}
        if can.thinking_switch:
            implied["enable_thinking"] = effort != "none"
        known = ["low", "medium", "high"] if can.reasoning is CHANNELS else [effort]
        if not implied:  # medium is OpenAI's default
            known = ["medium"] if can.reasoning else ["none", "medium"]
        if effort not in known:
            reason = f"This model's reasoning_effort can only be {' or '.join(known)}."
            raise ApiError(reason, "reasoning_effort", code="unsupported_value")
        for name, value in implied.items():
            if given.get(name, value) != value:
                reason = f"reasoning_effort contradicts chat_template_kwargs.{name}."
                raise ApiError(reason, "reasoning_effort")
        return given | implied

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._marker.sub(lambda name: name[0][0] + self._mark + name[0][1:], value)
        if isinstance(value, list):
            return [self._marked(item) for item in value]
        if isinstance(value, dict):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        return value

    def _trial(self, messages: list[Json], tools: list[Json] | None) -> str:
        if self.source is None:
            return ""
        try:
            return str(self._apply(messages, tools, chat_template=self.source, tokenize=False))
        except Exception:
            return ""

    def _try_out(self) -> None:
        """Almost any text is valid Jinja, so the wrong file would go unnoticed."""
        if self.source is None:
            return
        messages = [{"role": "user", "content": self._mark}]
        try:
            text = self._apply(messages, chat_template=self.source, tokenize=False)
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


def _any_of(names: set[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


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
