"""The limit on open files, which every stream counts against."""

import fcntl
import os
import resource
from contextlib import suppress

_MORE_THAN_ANY_LOAD = 1 << 20
_MACOS_MOST = 10_240
_RESERVED = 16_384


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


def reserve_descriptors(limit: float) -> None:
    """Grow the kernel's table of them now: once there are threads, each doubling stops the process for 20 ms."""
    with suppress(OSError):
        os.close(fcntl.fcntl(0, fcntl.F_DUPFD, int(min(limit, _RESERVED)) - 1))
