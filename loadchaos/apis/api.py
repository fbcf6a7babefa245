"""What the module of each API provides."""

from collections.abc import Callable
from dataclasses import dataclass

from loadchaos.apis.decoder import Decoder
from loadchaos.apis.promises import Promises
from loadchaos.apis.request import Request, Turn
from loadchaos.data.units import Json


@dataclass(frozen=True, slots=True)
class ApiSpec:
    path: str
    input_field: str
    """The field that holds the prompt. It tells which API a user's body is for."""
    encode: Callable[[Request, Json], Json]
    """Writes a request over a literal body, which may be empty, and returns a new body."""
    promises: Callable[[Json], Promises]
    decoder: type[Decoder]
    turns: Callable[[Json], list[Turn]]
    """The conversation in a literal body. Encoding these turns over that body changes nothing."""
    anonymized: Callable[[Json, Callable[[str], str], str], Json]
    """The body with each text that a person wrote mapped by a function, and each image replaced by a URL."""
    essential_fields: tuple[str, ...]
    """The shrinker never drops these."""
    limit_fields: tuple[str, ...]
    """The field that `encode` writes the token limit to, and then those that a server may take in its place."""
    stream_fields: tuple[str, ...]
    """The field that turns streaming on, and then those that are valid only with it."""
    list_fields: tuple[str, ...]
    """The shrinker may drop items of these."""
    schema_fields: tuple[str, ...]
    """These may hold JSON schemas, whose properties the shrinker may drop."""
