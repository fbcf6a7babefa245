"""What a request costs a server to prefill, in tokens, before the server has said so.

Text and tools count by their size. A picture, a sound, a film or a file counts by what engines make of one, which has
little to do with its bytes: they scale it down first, and one that is given by a URL has next to no bytes at all.
"""

from typing import Any

import msgspec

from loadchaos.apis import APIS
from loadchaos.apis.content import MEDIA_TYPES, media_type_of
from loadchaos.apis.request import MediaKind
from loadchaos.data.op import Op
from loadchaos.data.units import Json

BYTES_PER_TOKEN = 4
MEDIA_TOKENS: dict[MediaKind, int] = {
    # Models with a fixed grid take 256 or 576. Those that follow the resolution take about this for a megapixel.
    "image": 1024,
    # Encoders like Whisper's pad a clip to 30 s, and give 25 tokens a second.
    "audio": 750,
    # Engines sample 32 frames, of about 256 tokens each.
    "video": 8192,
    # A few pages, each as its text and as a picture.
    "file": 4096,
}


def cost_of(op: Op, size: int | None = None) -> int:
    """`size` is that of the body in bytes. With it, no text is read, so the time does not grow with the prompt."""
    if size is None:
        size = len(msgspec.json.encode(op.body))
    media: list[tuple[str, Json]] = []
    items = op.body.get(APIS[op.api].input_field)
    if type(items) is list and APIS[op.api].templated:
        _find_media(items, media)
    media_tokens = 0
    for media_type, block in media:
        media_tokens += MEDIA_TOKENS[MEDIA_TYPES[media_type]]
        size -= _characters(block)
    return max(0, size) // BYTES_PER_TOKEN + media_tokens


def _find_media(items: list[Any], found: list[tuple[str, Json]]) -> None:
    """Looks in messages, in their contents and in tools' results. This runs for every message of every request."""
    for item in items:
        if type(item) is not dict:
            continue
        inner = item.get("content") or item.get("output")
        if type(inner) is str:
            continue
        if type(inner) is list:
            _find_media(inner, found)
        elif type(inner) is dict:
            _find_media([inner], found)
        elif media_type := media_type_of(item):
            found.append((media_type, item))


def _characters(value: Any) -> int:
    """The length of all the strings in a block. Base64 and URLs have one byte for each character."""
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0
