"""A load-and-concurrency chaos tester for OpenAI-compatible LLM servers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loadchaos.api import LoadchaosError, Summary, UsageError, run
    from loadchaos.views import SKIP, Call, Logprob, Message, Reply, Request

__all__ = [
    "SKIP",
    "Call",
    "LoadchaosError",
    "Logprob",
    "Message",
    "Reply",
    "Request",
    "Summary",
    "UsageError",
    "__version__",
    "run",
]
_VIEWS = ("SKIP", "Call", "Logprob", "Message", "Reply", "Request")
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Workers and `--help` import this package too, and must not pay for the supervisor.
    if name in __all__:
        return getattr(import_module("loadchaos.views" if name in _VIEWS else "loadchaos.api"), name)
    raise AttributeError(f"module 'loadchaos' has no attribute {name!r}")
