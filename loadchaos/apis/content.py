"""The content of a message: one string, or a list of texts and media.

The APIs give their parts different names, so one reader serves them all. Each API's module has its own writer, and
falls back on the form of Chat Completions for a kind that it lacks: a server may then refuse the part, but it is never
left out in silence. A part that was read from a literal body keeps its block, of which only the text may change.
"""

import wave
from base64 import b64encode
from collections.abc import Callable
from io import BytesIO
from mimetypes import guess_type
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from loadchaos.apis.fields import as_object
from loadchaos.apis.request import Content, MediaKind, Part
from loadchaos.data.units import Json

MEDIA_TYPES: dict[str, MediaKind] = {
    **dict.fromkeys(("image_url", "image", "input_image", "image_embeds", "computer_screenshot"), "image"),
    **dict.fromkeys(("input_audio", "audio_url", "audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("video_url", "video"), "video"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
}
"""The kind of each `type` of block that holds media, in the APIs and in the engines' extensions of them."""
_UNTYPED = ("image_url", "image_embeds", "input_audio", "audio_url", "audio_embeds", "video_url")
"""vLLM takes a block without a type if it has one of these fields."""
_TEXT_SOURCES = ("text", "content")
"""A document of the Messages API with such a source is written out as text, and so is no file."""


def media_type_of(block: Json) -> str:
    """The block's key in `MEDIA_TYPES`; empty if it holds no media."""
    named = block.get("type")
    if named is None:
        return next((field for field in _UNTYPED if field in block), "")
    if not isinstance(named, str) or named not in MEDIA_TYPES:
        return ""
    if as_object(block.get("source")).get("type") in _TEXT_SOURCES:
        return ""
    return named


def data_url(mime_type: str, encoded: str) -> str:
    return f"data:{mime_type};base64,{encoded}"


def inline_data(url: str) -> tuple[str, str] | None:
    """The MIME type and the base64 of a data URL; None for any other URL."""
    if not url.startswith("data:"):
        return None
    mime_type, separator, encoded = url.removeprefix("data:").partition(";base64,")
    return (mime_type, encoded) if separator else None


def silence_url() -> str:
    """A tenth of a second of silence."""
    clip = BytesIO()
    with wave.open(clip, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(16_000)
        writer.writeframes(bytes(2 * 1600))
    return data_url("audio/wav", b64encode(clip.getvalue()).decode())


def read(content: Any) -> Content:
    """A content of a literal body. Writing it back changes nothing."""
    if isinstance(content, list):
        return tuple(map(read_part, content))
    return content if isinstance(content, str) else None


def read_simplified(content: Any) -> Content:
    """The same, but a list of one text is read as that text. `write` puts it back in its block."""
    if _is_one_text(content):
        return read_part(content[0]).value
    return read(content)


def read_portable(content: Any) -> str | tuple[Part, ...]:
    """A content that any API can write. Only a part that has no meaning beyond its own API keeps its block."""
    found = read(content) or ""
    if isinstance(found, str):
        return found
    return tuple(
        replace(part, original=UNSET) if part.kind == "text" or part.value or part.file_id else part for part in found
    )


def read_part(original: Any) -> Part:
    block = as_object(original)
    media_type = media_type_of(block)
    if media_type:
        return _read_media(block, media_type)
    text_field = _text_field(block)
    if text_field:
        return Part("text", block[text_field], original=original)
    return Part("other", original=original)


def _read_media(block: Json, media_type: str) -> Part:
    kind, inner = MEDIA_TYPES[media_type], block.get(media_type)
    # The details are under `source` on Messages, under the type's name on chat, and in the block itself on Responses.
    details = block | as_object(block.get("source")) | as_object(inner)

    def first(*fields: str) -> str:
        return next((details[field] for field in fields if isinstance(details.get(field), str)), "")

    name, encoded = first("filename", "title"), first("data", "file_data")
    url = first("url", "image_url", "audio_url", "video_url", "file_url")
    if encoded.startswith("data:"):
        url = encoded
    elif encoded and kind == "audio":
        url = data_url(f"audio/{first('format')}", encoded)
    elif encoded:
        url = data_url(first("media_type") or guess_type(name)[0] or "application/pdf", encoded)
    return Part(kind, url, name, first("file_id"), first("detail"), original=block)


def _text_field(block: Json) -> str:
    """The field that holds a block's text, or a tool's result that is one string; empty if it has neither."""
    return next((field for field in ("text", "content") if isinstance(block.get(field), str)), "")


def _is_one_text(content: Any) -> bool:
    return isinstance(content, list) and len(content) == 1 and read_part(content[0]).kind == "text"


def write(content: str | tuple[Part, ...], write_part: Callable[[Part], Json], *, over: Any = None) -> Any:
    """A content as it goes on the wire. `over` is the literal content that `read_simplified` gave it for, if any."""
    has_own_block = _is_one_text(over)
    if isinstance(content, str):
        return [_with_text(over[0], content)] if has_own_block else content
    blocks = []
    for part in content:
        if part.kind == "text" and has_own_block:
            blocks.append(_with_text(over[0], part.value))
            has_own_block = False
        elif part.original is UNSET:
            blocks.append(write_part(part))
        elif part.kind == "text":
            blocks.append(_with_text(part.original, part.value))
        else:
            blocks.append(part.original)
    return blocks


def _with_text(block: Json, text: str) -> Json:
    return block | {_text_field(block): text}
