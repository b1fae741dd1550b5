"""For routes that are a layer over another's body: errors must name the caller's own fields."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from pydantic import model_validator

from kvlens.app.body import Body, unsupported
from kvlens.app.errors import ApiError

Refused = dict[str, tuple[Any, ...]]  # fields, with the values at which they change nothing


class RefusingBody(Body):
    """A body with unsupported fields of its own."""

    refused: ClassVar[Refused] = {}
    advice: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, fields: Any) -> Any:
        for name, harmless in cls.refused.items() if isinstance(fields, dict) else ():
            if fields.get(name) not in (None, *harmless):
                raise unsupported(name, cls.advice.get(name, ""))
        return fields


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Rewrites the field that an error blames, by the first pattern to match its start."""
    try:
        yield
    except ApiError as error:
        detail = error.body["error"]
        for pattern, name in names.items():
            if inner := re.match(rf"{pattern}(?!\w)", detail["param"] or ""):
                outer = inner.expand(name)
                detail["param"] = outer + detail["param"][inner.end() :]
                if detail["message"].startswith(inner[0]):
                    detail["message"] = outer + detail["message"][inner.end() :]
                break
        raise
