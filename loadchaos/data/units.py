"""Annotated types that tell the profile loader how people may spell a value."""

from typing import Annotated, Any

from msgspec import Meta

Seconds = Annotated[float, Meta(ge=0, extra={"unit": "duration"})]
Share = Annotated[float, Meta(ge=0, le=1, extra={"unit": "share"})]
Bytes = Annotated[int, Meta(ge=0, extra={"unit": "size"})]
FilePath = Annotated[str, Meta(extra={"unit": "path"})]
Count = Annotated[int, Meta(ge=1)]
Span = Annotated[tuple[Count, Count], Meta(extra={"unit": "span"})]
Json = dict[str, Any]
