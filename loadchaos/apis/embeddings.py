"""The embeddings API. Each turn of a request is one input."""

import struct
from base64 import b64decode
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from loadchaos.apis import chat
from loadchaos.apis.api import ApiSpec
from loadchaos.apis.decoder import Decoder
from loadchaos.apis.errors import DECODE_ERRORS, excerpt, read_refusal
from loadchaos.apis.fields import as_list, put
from loadchaos.apis.promises import Promises
from loadchaos.apis.request import Request, Turn
from loadchaos.data.exchange import Usage
from loadchaos.data.units import Json
from loadchaos.data.vectors import vector_of

_BYTES_PER_VECTOR = 256 << 10
"""Enough for 8,192 dimensions written as decimals."""
_MOST_BYTES = 256 << 20


def encode(request: Request, base: Json) -> Json:
    """What only a generation has, such as a limit or tools, is left out."""
    body = dict(base)
    if request.turns is not None:
        inputs = [turn.original if turn.text is None else turn.text for turn in request.turns]
        is_single = len(inputs) == 1 and request.turns[0].original is UNSET
        body["input"] = inputs[0] if is_single else inputs
    if request.model is not None:
        put(body, "model", request.model)
    if request.encoding is not None:
        body["encoding_format"] = request.encoding
    return body


def turns(body: Json) -> list[Turn]:
    given = body.get("input")
    if isinstance(given, str):
        return [Turn("user", given)]
    if any(type(item) is int for item in as_list(given)):
        return [Turn("user", None, original=given)]  # These are the token ids of one input.
    return [Turn("user", item if isinstance(item, str) else None, original=item) for item in as_list(given)]


def promises(body: Json) -> Promises:
    inputs = tuple(turn.text for turn in turns(body))
    # An engine runs each input as a sequence of its own, which ends after one step.
    return Promises(
        max_tokens=1,
        choices=len(inputs) or 1,
        model=str(body.get("model", "")),
        templated=False,
        inputs=inputs or (None,),
        is_plain_input=body.keys() <= {"input", "model", "encoding_format", "user"},
    )


def anonymized(body: Json, reword: Callable[[str], str], image: str) -> Json:
    return chat.reworded(body, reword, lambda part: None)


class Entry(Struct, gc=False):
    embedding: list[float | None] | str
    """Some servers write NaN as null."""
    index: int | None = None


class Counts(Struct, gc=False):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class Document(Struct, gc=False):
    data: list[Entry] | None = None
    usage: Counts | None = None
    error: Any = None


_decode = msgspec.json.Decoder(Document).decode


class EmbeddingsDecoder(Decoder):
    def __init__(self, *, streamed: bool, token_limit: int, status: int = 200) -> None:
        super().__init__(streamed=False, token_limit=token_limit, status=status)
        self._most_bytes = self._most_held = min(_MOST_BYTES, self._most_bytes + _BYTES_PER_VECTOR * token_limit)

    def _read(self, name: str, data: bytes) -> None:
        reply, document = self._reply, None
        try:
            document = _decode(data)
        except DECODE_ERRORS:
            document = self._salvage(data, Document)
        if document is None:
            return
        if document.error:
            reply.error = read_refusal(data)
        if document.usage:
            reply.usage = Usage(document.usage.prompt_tokens, None, document.usage.total_tokens)
        for place, entry in enumerate(document.data or ()):
            # Google's endpoint leaves out an index of 0.
            index = place if entry.index is None or abs(entry.index) > _MOST_BYTES else entry.index
            reply.vectors.append(vector_of(index, self._values(entry.embedding)))

    def _values(self, embedding: list[float | None] | str) -> list[Any]:
        if not isinstance(embedding, str):
            return embedding
        try:
            packed = b64decode(embedding, validate=True)
            return list(struct.unpack(f"<{len(packed) // 4}f", packed))
        except (ValueError, struct.error):
            self._flaw("wrong-type", f"a vector is not float32 in base64: {excerpt(embedding.encode(), 80)}")
            return []


SPEC = ApiSpec(
    title="embeddings",
    path="/v1/embeddings",
    input_field="input",
    encode=encode,
    promises=promises,
    decoder=EmbeddingsDecoder,
    turns=turns,
    anonymized=anonymized,
    essential_fields=("input", "model"),
    limit_fields=("max_tokens",),
    stream_fields=("stream",),
    list_fields=("input",),
    schema_fields=(),
    own_fields=("encoding_format", "dimensions"),
    generates=False,
    templated=False,
)
