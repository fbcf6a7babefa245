"""Annotated types that tell the profile loader how people may write a value."""

from typing import Annotated, Any

from msgspec import Meta

NAME = "[A-Za-z_][A-Za-z0-9_]*"
"""The name of an environment variable."""


def unit(name: str) -> Meta:
    """Marks a type with the way that it is written. The loader, the writer and the JSON Schema go by this name."""
    return Meta(extra_json_schema={"unit": name})


def about(description: str, *, kinds: tuple[str, ...] = ()) -> Meta:
    """Describes a key in the JSON Schema. With `kinds`, the key is legal only in workloads of those kinds."""
    prefix = f"{' and '.join(kinds)}: " if kinds else ""
    return Meta(description=prefix + description, extra={"kinds": kinds})


Seconds = Annotated[float, Meta(ge=0), unit("duration")]
Share = Annotated[float, Meta(ge=0, le=1), unit("share")]
ShareOrBoolean = Annotated[float, Meta(ge=0, le=1), unit("share-or-boolean")]
Bytes = Annotated[int, Meta(ge=0), unit("size")]
FilePath = Annotated[str, unit("path")]
Command = Annotated[str, unit("command")]
Verbatim = Annotated[str, unit("verbatim")]
"""A text whose blanks count, also at its ends."""
Count = Annotated[int, Meta(ge=1)]
Span = Annotated[tuple[Count, Count], unit("span")]
Json = dict[str, Any]
