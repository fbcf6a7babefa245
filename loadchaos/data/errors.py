"""The errors that a user can mend, and the exit statuses."""

import traceback
from enum import IntEnum
from pathlib import PurePath


class Exit(IntEnum):
    PASS = 0
    FAIL = 1
    USAGE = 2
    INCONCLUSIVE = 3
    INTERNAL = 4


class LoadchaosError(Exception):
    """Its message is the whole story: it is shown without a traceback."""

    status = Exit.INTERNAL


class UsageError(LoadchaosError):
    """A bad profile, option or run folder."""

    status = Exit.USAGE


class WriteError(LoadchaosError):
    """A file of the run folder cannot be written, as on a full disk. Neither the server nor loadchaos is at fault."""

    status = Exit.INCONCLUSIVE


class InconclusiveError(LoadchaosError):
    """The run cannot go on, and the server is not shown to be at fault."""

    status = Exit.INCONCLUSIVE


class ServerDownError(Exception):
    """The judge has found that the server can no longer be tested as it is."""


def describe_bug(error: Exception) -> str:
    """Its message is left out, since it may quote a prompt."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {PurePath(place.filename).name}:{place.lineno}"
