"""Validation of what is read from files."""

import os
import sys
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from typing_extensions import Self

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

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


def read_toml(path: str | os.PathLike[str], schema: type[Schema]) -> Schema:
    """The file's settings, or an error that names the file and the first bad one."""
    try:
        values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from error
    return validated(schema, values, str(path))
