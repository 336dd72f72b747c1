"""OpenAI's `response_format` and vLLM's `structured_outputs`, and their translation into an `OutputFormat`."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from lora_cache.messages import OutputFormat
from server.http.parameters import Array, Label, NeutralValues, ParameterError, Parameters

ANY_OBJECT = OutputFormat(json_schema={"type": "object"})


class JsonSchema(Parameters):
    name: Label = ""
    description: Label = ""
    given: dict[str, Any] = Field(alias="schema")
    strict: bool = False  # The schema is enforced either way.


class ResponseFormat(Parameters):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ParameterError.missing("json_schema")
        if self.type != "json_schema" and self.json_schema is not None:
            raise ParameterError(lambda param: f'{param} needs the type "json_schema"', member="json_schema")
        return self

    def output_format(self) -> OutputFormat | None:
        if self.json_schema:
            return OutputFormat(json_schema=self.json_schema.given)
        return ANY_OBJECT if self.type == "json_object" else None


class StructuredOutputs(Parameters):
    json_schema: Any = Field(None, alias="json")
    json_object: bool = False
    choice: Array[str] | None = None
    regex: str | None = None
    grammar: str | None = None

    def neutral_values(self) -> NeutralValues:
        return dict.fromkeys(("disable_fallback", "disable_any_whitespace", "disable_additional_properties"), (False,))

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if self.json_object + sum(value is not None for value in self._kinds().values()) != 1:
            raise ParameterError(
                lambda param: f"{param} needs exactly one of json, json_object, choice, regex and grammar"
            )
        return self

    def output_format(self) -> OutputFormat:
        return ANY_OBJECT if self.json_object else OutputFormat(**self._kinds())

    def _kinds(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("json_schema", "choice", "regex", "grammar")}
