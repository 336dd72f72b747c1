"""The base of the pydantic models that describe requests. It makes sure that no parameter is ever ignored."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails
from starlette.requests import Request

from server.http.body import parse_body, read_body
from server.http.replies import BadRequestError, to_json

T = TypeVar("T")

# Parameters that are not supported, each with the values at which it asks for nothing and so can be accepted.
NeutralValues = Mapping[str, tuple[object, ...]]

# For each of pydantic's errors about a type, the type that it wanted.
_WANTED_TYPES = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "a string",
    "list_type": "an array",
    "dict_type": "an object",
    "model_type": "an object",
    "string_or_list_type": "a string or an array",
}

# JSON does not tell 3.0 from 3, and some clients write every number as a float.
Integer = Annotated[int, BeforeValidator(lambda value: int(value) if _is_whole_float(value) else value)]
# A label is the caller's own, and asks nothing of a server. It is not kept, as it may be of any size.
Label = Annotated[str, AfterValidator(lambda _: "")]
Labels = Annotated[dict[str, Any], AfterValidator(lambda _: {})]
# Validation stops at an array's first bad item, so that a huge array cannot cause a huge list of errors.
Array = Annotated[list[T], Field(fail_fast=True)]
StringOrArray = Annotated[
    Annotated[str, Tag("<str>")] | Annotated[Array[T], Tag("<list>")],
    Discriminator(
        lambda value: f"<{type(value).__name__}>",
        custom_error_type="string_or_list_type",
        custom_error_message="must be a string or an array",
    ),
]


class ParameterError(ValueError):
    """Refuses a parameter from inside a validator, which does not know where in the request its value stands.

    `describe` is given the parameter's whole path, such as `messages[0].content`, and returns the error's message.
    A validator of a whole object names the `member` that is at fault.
    """

    def __init__(self, describe: Callable[[str], str], *, member: str | None = None, code: str = "invalid_argument"):
        super().__init__(code)
        self.describe, self.member, self.code = describe, member, code

    @classmethod
    def missing(cls, member: str | None = None) -> Self:
        return cls(lambda param: f"{param} is required", member=member, code="missing_required_parameter")


def between(least: int, most: int) -> AfterValidator:
    """Limits an `Integer` field to a range, including both ends."""

    def check(value: int) -> int:
        if not least <= value <= most:
            raise ParameterError(lambda param: f"{param} must be from {least} to {most}, not {_shown(value)}")
        return value

    return AfterValidator(check)


class Parameters(BaseModel):
    """A JSON object in a request. A subclass has one field for each parameter that it supports.

    A null counts as left out. Any other parameter is refused by name, unless `neutral_values` allows its value.
    """

    model_config = ConfigDict(strict=True, frozen=True)

    @classmethod
    def parse(cls, values: object) -> Self:
        """Validates parsed JSON. The `BadRequestError` that it raises names the first parameter at fault."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _bad_request(error.errors(include_url=False)[0]) from None

    @classmethod
    async def read(cls, request: Request) -> Self:
        """Reads and validates a request's JSON body."""
        return await parse_body(request, await read_body(request), cls.parse)

    def neutral_values(self) -> NeutralValues:
        return {}

    @model_validator(mode="wrap")
    @classmethod
    def _ignore_nothing(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, dict):
            return validate(values)
        given = {name: value for name, value in values.items() if value is not None}
        parsed = validate(given)
        if len(given) > len(supported := parsed.model_fields_set):
            neutral = parsed.neutral_values()
            supported = {cls.model_fields[name].alias or name for name in supported}
            for name, value in given.items():
                if name not in supported and value not in neutral.get(name, ()):
                    raise _unsupported(name, neutral.get(name, ()))
        return parsed


def _unsupported(name: str, neutral: tuple[object, ...]) -> ParameterError:
    advice = f"leave it out, or send {to_json(neutral[0])}" if neutral else "leave it out"
    return ParameterError(
        lambda param: f"the parameter {param!r} is not supported: {advice}",
        member=name[:80],
        code="unsupported_parameter",
    )


def _bad_request(error: ErrorDetails) -> BadRequestError:
    """Translates one of pydantic's errors into OpenAI's terms: a message, a `param` and a `code`."""
    cause = ParameterError.missing() if error["type"] == "missing" else error.get("ctx", {}).get("error")
    steps = [step for step in error["loc"] if step not in ("<str>", "<list>")]
    if isinstance(cause, ParameterError):
        param = _path(steps if cause.member is None else [*steps, cause.member])
        return BadRequestError(cause.describe(param), param, code=cause.code)
    param = _path(steps)
    if error["type"] == "model_type" and (not steps or isinstance(steps[-1], int)):
        return BadRequestError(f"{param or 'the body'} must be a JSON object", param or None, code="invalid_type")
    if wanted := _WANTED_TYPES.get(error["type"]):
        return BadRequestError(f"{param} must be {wanted}, not {_shown(error['input'])}", param, code="invalid_type")
    return BadRequestError(f"{param} is not valid: {error['msg']}", param)


def _path(steps: list[int | str]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")


def _shown(value: object) -> str:
    if isinstance(value, list | dict):
        return "an array" if isinstance(value, list) else "an object"
    return f"{json.dumps(value):.80}"


def _is_whole_float(value: object) -> bool:
    return isinstance(value, float) and value.is_integer()
