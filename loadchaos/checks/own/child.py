"""The process that runs the checks. It writes their names, and then a line for each check on each reply."""

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Container
from itertools import chain, count
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from loadchaos.views import SKIP, Reply, Request

_PREFIX = "check_"


def _load(source: str) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    sys.path.insert(0, str(Path(source).parent))  # It may import the files beside it.
    spec = importlib.util.spec_from_file_location(f"checks_{len(sys.path)}", source)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _described(error: BaseException) -> str:
    words = type(error).__name__
    if str(error):
        words += f": {error}"
    frames = traceback.extract_tb(error.__traceback__)
    own_frames = [frame for frame in frames if _is_the_teams(frame.filename)]
    if own_frames:
        words += f" ({Path(own_frames[-1].filename).name}, line {own_frames[-1].lineno})"
    return words


def _is_the_teams(filename: str) -> bool:
    return filename != __file__ and not filename.startswith("<") and "importlib" not in filename


def _is_of_standard_library(function: object) -> bool:
    return inspect.isfunction(function) and function.__module__.partition(".")[0] in sys.stdlib_module_names


def _functions(source: str) -> dict[str, Callable[..., Any]]:
    named = {name: each for name, each in vars(_load(source)).items() if name.startswith(_PREFIX) and callable(each)}
    # A file may import a function such as subprocess.check_output, which is no check.
    found = {name: each for name, each in named.items() if not _is_of_standard_library(each)}
    if not found:
        raise LookupError(f"it has no function whose name starts with {_PREFIX}")
    for name, function in found.items():
        if inspect.iscoroutinefunction(function):
            raise TypeError(f"{name} is async; make it a plain function")
        try:
            inspect.signature(function).bind(None, None)
        except TypeError:
            raise TypeError(f"{name} must take two arguments, the request and the reply") from None
    return found


def _free_name(name: str, source: str, taken: Container[str]) -> str:
    """Several files may have a check of one name, and the files may have one name too."""
    stem = Path(source).stem if source.endswith(".py") else source
    numbered = (f"{stem}-{number}.{name}" for number in count(2))
    return next(candidate for candidate in chain([name, f"{stem}.{name}"], numbered) if candidate not in taken)


def _result(function: Callable[..., Any], line: bytes) -> tuple[str, str]:
    """Each check decodes its own copy, so that one which changes the body cannot mislead the next."""
    try:
        value = function(*msgspec.json.decode(line, type=tuple[Request, Reply]))
    except AssertionError as error:
        return "broke", f"it raised {_described(error)}; to report a fault of the server, return a text"
    except BaseException as error:
        return "broke", f"it raised {_described(error)}"
    if value is SKIP:
        return "skipped", ""
    if value is False:
        return "failed", "the check returned False"
    if isinstance(value, str) and value:
        return "failed", value
    if value is None or value is True or isinstance(value, str):
        return "passed", ""
    return "broke", f"it returned a {type(value).__name__}; return None, a text, or loadchaos.SKIP"


def main() -> None:
    requests, results, *sources = sys.argv[1:]
    given, output = os.fdopen(int(requests), "rb"), os.fdopen(int(results), "wb", buffering=0)
    # A check's subprocess must not keep a pipe open, and what a check prints must not reach the terminal.
    for pipe in (given, output):
        os.set_inheritable(pipe.fileno(), False)
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

    def say(*words: object) -> None:
        output.write(
            msgspec.json.encode([str(each)[:2000].encode(errors="replace").decode() for each in words]) + b"\n"
        )

    checks: dict[str, Callable[..., Any]] = {}
    for source in sources:
        try:
            found = _functions(source)
        except BaseException as error:
            return say("", f"{source}: {_described(error)}")
        for name, function in found.items():
            checks[_free_name(name, source, checks)] = function
    say(*checks)
    for line in given:
        wanted, _, views = line.partition(b"\t")
        for name in msgspec.json.decode(wanted):
            say(*_result(checks[name], views))
    return None
