"""Does the upstream get the request that the client sent?"""

import json
from collections.abc import Iterator
from math import isclose
from typing import Any

from loadchaos.apis.meaning import EXTENSIONS, Item, conversation_of, settings_of
from loadchaos.data.exchange import clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.op import Op
from loadchaos.gateway.added import added_settings, renamed_to

REQUEST = "request"
"""The first word of these symptoms' causes. The second names the setting."""
_FLOAT32 = 1e-6
"""Gateways in Rust hold a temperature in 32 bits, and write it back with this error."""
_MAY_NOT_GROW = ("logit_bias", "chat_template_kwargs")
"""In these objects, a further member changes the output too."""
_SHOWN_CHARS = 300
_KINDS = {
    "text": "a message",
    "image": "an image",
    "audio": "audio",
    "video": "a video",
    "file": "a file",
    "call": "an earlier call",
    "result": "a tool's result",
}


def differences(sent: Op, received: Op) -> Iterator[Symptom]:
    """A gateway may add fields of its own, as long as they leave the model's output alone."""
    yield from _conversation(conversation_of(sent), conversation_of(received))
    theirs = settings_of(received)
    lost: set[str] = set()
    for name, value in settings_of(sent).items():
        got = theirs.get(name)
        if name.partition(".")[0] in lost:
            continue
        has_grown = name in _MAY_NOT_GROW and not _holds(value, got)
        if has_grown or not _holds(got, value):
            lost.add(name)
            yield _changed(name, value, got, sent, received)
        else:
            yield from _reordered(name, value, got)
    for name, value in added_settings(sent, received):
        # A gateway may have to name a limit for its upstream, and one that is high enough changes nothing.
        title, is_doubtful = f"The gateway adds {name} to a request", name == "max_tokens"
        yield _altered(f"{name} added", title, f"no {name}", shown(value), is_doubtful)


def _changed(name: str, value: Any, got: Any, sent: Op, received: Op) -> Symptom:
    if got is not None:
        return _altered(name, f"The gateway changes {name} in a request", *from_first_difference(value, got))
    title, instead = f"The gateway drops {name} in a request", "nothing"
    field = renamed_to(value, sent, received)
    if field:
        title = f"The gateway renames {name} to {clip(field, 60)} in a request"
        instead = f"no {name}, but {shown({field: received.body[field]})}"
    return _altered(name, title, shown(value), instead, is_doubtful=name in EXTENSIONS)


def _reordered(name: str, value: Any, got: Any) -> Iterator[Symptom]:
    ours, theirs = _property_order(value), _property_order(got)
    if ours != [key for key in theirs if key in ours]:
        title = f"The gateway reorders the properties in {name}, and an engine generates them in that order"
        yield _altered(f"{name} order", title, shown(ours), shown(theirs), is_doubtful=True)


def shown(value: object) -> str:
    return clip(json.dumps(value, ensure_ascii=False), _SHOWN_CHARS)


def from_first_difference(*values: object) -> tuple[str, str]:
    """Two values as JSON. What long ones have in common at their start is left out."""
    one, other = (json.dumps(value, ensure_ascii=False) for value in values)
    differing = (at for at, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    start = max(0, next(differing, min(len(one), len(other))) - 40)
    if start and max(len(one), len(other)) > _SHOWN_CHARS / 2:
        one, other = "…" + one[start:], "…" + other[start:]
    return clip(one, _SHOWN_CHARS), clip(other, _SHOWN_CHARS)


def _altered(name: str, title: str, sent: str, got: str, is_doubtful: bool = False) -> Symptom:
    confidence: Confidence = "hint" if is_doubtful else "certain"
    promise, seen = "The upstream gets what the client sent.", f"the client sent {sent}; the upstream got {got}"
    return Symptom("altered", f"{REQUEST} {name}", title, promise, seen, confidence)


def _holds(got: Any, sent: Any) -> bool:
    """Whether all that was sent is there. An object may have gained members."""
    if isinstance(sent, dict):
        return isinstance(got, dict) and all(key in got and _holds(got[key], value) for key, value in sent.items())
    if isinstance(sent, list):
        return isinstance(got, list) and len(got) == len(sent) and all(map(_holds, got, sent))
    if isinstance(sent, float) and isinstance(got, int | float):
        return isclose(got, sent, rel_tol=_FLOAT32)
    return bool(got == sent) and isinstance(got, bool) == isinstance(sent, bool)


def _property_order(value: Any) -> list[str]:
    if not isinstance(value, dict):
        return []
    own = list(value["properties"]) if isinstance(value.get("properties"), dict) else []
    return own + [name for key in sorted(value) for name in _property_order(value[key])]


def _conversation(sent: list[Item], received: list[Item]) -> Iterator[Symptom]:
    """Each item must be there, in order. Neighbouring texts of one role may have been joined."""
    rest = list(received)
    for item in sent:
        place = next((at for at, each in enumerate(rest) if _is_in(item, each)), None)
        if place is None:
            like = next((each for each in rest if (each.role, each.kind) == (item.role, item.kind)), None)
            sides = (shown(item.value), shown(like.value) if like else "nothing like it")
            if like and isinstance(item.value, str) and item.value != like.value:
                sides = from_first_difference(item.value, like.value)
            elif like and item.kind == "result":
                sides = f"a result of call {item.of_call}", f"one of call {like.of_call}"
            yield _altered("messages", f"The gateway drops or changes {_KINDS[item.kind]} ({item.role})", *sides)
            return
        found, rest = rest[place], rest[place + 1 :]
        if item.kind == "text" and (after := found.value.partition(item.value)[2]).strip():
            rest.insert(0, Item(found.role, "text", after))
    for role in dict.fromkeys(each.role for each in received):
        ours, theirs = (_said_by(role, items) for items in (sent, received))
        if len("".join(theirs.split())) > len("".join(ours.split())):
            # A gateway may be set up to add a system prompt.
            title, sides = f"The gateway adds to the conversation ({role})", from_first_difference(ours, theirs)
            yield _altered(f"messages added {role}", title, *sides, is_doubtful=role == "system")


def _is_in(item: Item, other: Item) -> bool:
    if (item.role, item.kind, item.of_call) != (other.role, other.kind, other.of_call):
        return False
    return bool(item.value in other.value if item.kind == "text" else item.value == other.value)


def _said_by(role: str, items: list[Item]) -> str:
    return " ".join(each.value if each.kind == "text" else each.kind for each in items if each.role == role)
