"""What all request bodies share. Null means absent, and unknown fields are ignored."""

import contextlib
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from kvlens.app import limits
from kvlens.app.errors import ApiError

# OpenAI's and vLLM's fields that would change the answer, with the values at which they do not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "echo": (False,),  # in chat
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


def unsupported(param: str, advice: str = "", value: str | None = None) -> ApiError:
    what = param if value is None else f"{param} {value[:100]!r}"
    message = f"{what} is not supported. {advice}".strip()
    return ApiError(message, param, code="unsupported_parameter")


def expected(forms: str) -> WrapValidator:
    """One plain message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        with contextlib.suppress(ValidationError):
            return handler(value)
        raise ValueError(f"Input should be {forms}")

    return WrapValidator(validate)


class Body(BaseModel):
    # A limit on length also makes pydantic refuse strings with lone surrogates.
    model_config = ConfigDict(strict=True, allow_inf_nan=False, str_max_length=limits.BODY_BYTES)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unsupported(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(fields.keys() & UNSUPPORTED.keys()):
            if name not in cls.model_fields and fields[name] not in UNSUPPORTED[name]:
                raise unsupported(name)
        return fields
