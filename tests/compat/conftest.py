"""These tests use only what users can: the command line, `import loadchaos` and the files of a run folder."""

import runpy
import shutil
import sys
from pathlib import Path
from subprocess import CompletedProcess

import pytest


@pytest.fixture(params=["format1", "format2"])
def stored(request, tmp_path):
    """A copy of the files that a release wrote, because commands write to the folders that they open."""
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / request.param)


@pytest.fixture
def cli(capfd, monkeypatch):
    """`python -m loadchaos` in this process, because starting an interpreter costs more than most commands do."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["loadchaos", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("loadchaos", run_name="__main__")
        return CompletedProcess(arguments, stop.value.code or 0, *capfd.readouterr())

    return run


@pytest.fixture
def lost():
    return _lost


def _lost(old, new, path=""):
    """Each value of the JSON document `old` that `new` lacks or has changed. Objects may gain keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing = [f"{path}.{key} is gone" for key in old if key not in new]
        return missing + [each for key in old if key in new for each in _lost(old[key], new[key], f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [each for index, item in enumerate(old) for each in _lost(item, new[index], f"{path}[{index}]")]
    return [] if old == new else [f"{path} was {old!r} and is {new!r}"]
