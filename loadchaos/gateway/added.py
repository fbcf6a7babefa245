"""Which of the fields that a gateway adds to a request change what the model writes."""

from collections.abc import Iterator
from typing import Any

from loadchaos import apis
from loadchaos.apis.meaning import WITHOUT_EFFECT, settings_of
from loadchaos.data.op import Op

_TRANSLATED = ("reasoning_effort", "parallel_tool_calls", "chat_template_kwargs")
"""Messages and Responses ask for these in other words, so a gateway that translates them has to add them."""
_SHOWING = ("logprobs", "top_logprobs")
"""These change only what a reply shows."""
_OF_TOOLS = ("tool_choice", "parallel_tool_calls")


def added_settings(sent: Op, received: Op) -> Iterator[tuple[str, Any]]:
    """Each setting that the client left out and the upstream got, unless its value is as good as none."""
    ours, theirs = settings_of(sent), settings_of(received)
    for name, value in theirs.items():
        # A name with a dot is a part of another setting, and is compared with that.
        if name in ours or "." in name or name in _SHOWING:
            continue
        is_translated = name in _TRANSLATED and sent.api != apis.DEFAULT
        has_no_tools = name in _OF_TOOLS and "tools" not in theirs
        is_neutral = value in ("", [], {}) or value in WITHOUT_EFFECT.get(name, ())
        if not (is_translated or has_no_tools or is_neutral):
            yield name, value


def renamed_to(value: Any, sent: Op, received: Op) -> str:
    """The field that the gateway added with the value of a setting that it dropped; empty if there is none."""
    for name, got in received.body.items():
        is_reordered = (
            isinstance(got, list) and isinstance(value, list) and sorted(map(repr, got)) == sorted(map(repr, value))
        )
        if name not in sent.body and type(got) is type(value) and (got == value or is_reordered):
            return name
    return ""
