"""The requests files that this process sends from. Each is opened once, and must still be the file that was checked."""

from functools import cache

from loadchaos.traffic.inputs.requests_file import RequestsFile
from loadchaos.traffic.inputs.spans import Fingerprint

_checked: dict[str, Fingerprint] = {}


def use_files(checked: dict[str, Fingerprint]) -> None:
    """Start a run whose profile had these files when it was loaded. Those of an earlier run are forgotten."""
    _checked.clear()
    _checked.update(checked)
    requests_file.cache_clear()


@cache
def requests_file(path: str) -> RequestsFile:
    return RequestsFile(path, _checked.get(path))
