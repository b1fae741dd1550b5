"""The two fields that give a reply a form: OpenAI's, and vLLM's."""

from typing import Annotated, Any, Literal

from pydantic import Field

from kvlens.app.body import Body, expected


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = Field(default=False, description="The schema is enforced either way.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    json_: Annotated[dict[str, Any] | str, expected("a JSON schema, or its text")] | None = Field(
        default=None, alias="json"
    )
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = Field(default=None, description="In Lark, or in GBNF.")
    json_object: bool = False
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
