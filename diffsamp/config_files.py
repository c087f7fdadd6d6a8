"""Settings from TOML files."""

import os
import tomllib
from pathlib import Path

from diffsamp.records import Schema, validated


def read_toml(path: str | os.PathLike[str], schema: type[Schema]) -> Schema:
    """The file's settings, or an error that names the file and the first bad one."""
    try:
        values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from error
    return validated(schema, values, str(path))
