"""The limit on open files. Each open request needs one, for its socket."""

import fcntl
import os
import resource
from contextlib import suppress

_MORE_THAN_ANY_LOAD = 1 << 20
_MACOS_MAX = 10_240
"""macOS may report no hard limit, and still refuse a soft limit above this one."""
_RESERVED = 16_384


def raise_descriptor_limit() -> float:
    """Raise this process's limit as far as it is permitted, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return float("inf")
    for wanted in (_MORE_THAN_ANY_LOAD if hard == resource.RLIM_INFINITY else hard, _MACOS_MAX):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(soft, wanted)
    return soft


def reserve_descriptors(limit: float) -> None:
    """Make the kernel grow its table of open files now, by opening one with a high number.

    Once the process has threads, each doubling of that table stops it for 20 ms, which would be measured as latency.
    """
    with suppress(OSError):
        os.close(fcntl.fcntl(0, fcntl.F_DUPFD, int(min(limit, _RESERVED)) - 1))
