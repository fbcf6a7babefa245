"""The limit on open files, which every stream counts against."""

import resource
from contextlib import suppress

_MORE_THAN_ANY_LOAD = 1 << 20
_MACOS_MOST = 10_240


def raise_descriptor_limit() -> float:
    """Raise this process's limit as far as it is permitted, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return float("inf")
    for wanted in (_MORE_THAN_ANY_LOAD if hard == resource.RLIM_INFINITY else hard, _MACOS_MOST):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(soft, wanted)
    return soft
