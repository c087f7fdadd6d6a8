"""Settings from TOML files."""

import os
import tomllib
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

Schema = TypeVar("Schema", bound=BaseModel)


def read_toml(path: str | os.PathLike[str], schema: type[Schema]) -> Schema:
    """The file's settings, or an error that names the file and the first bad one."""
    try:
        return schema.model_validate(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from error
