"""Wrapping one of vLLM's functions, so that several mutants can wrap the same one."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` by the decorated function, which gets the original as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return replace
