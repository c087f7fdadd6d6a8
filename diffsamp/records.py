"""Validation of what is read from files."""

from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

Schema = TypeVar("Schema", bound=BaseModel)


def validated(schema: type[Schema], values: Any, source: str) -> Schema:
    """`values` as a `schema`, or an error that names `source` and the first bad field."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{source}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Any, source: str) -> Self:
        return validated(cls, values, source)
