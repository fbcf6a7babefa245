"""Today's judge on recorded runs of real servers. tests/real/keep_run.py stores a new one."""

import lzma
from pathlib import Path

import pytest

from loadchaos.runner.rejudge import judge_folder
from loadchaos.store.database import read_record

FOLDER = Path(__file__).with_name("recorded")
ERRORS = {
    "llama.cpp-9222-no-cancels": set(),
    "llama.cpp-9222-mixed": {"orphan"},
    "llama.cpp-9222-hunt": {"orphan", "crash"},
    "llama.cpp-9222-unified-cache": {"orphan", "stream-cut", "server-error"},
    "vllm-0.28.0-mixed": set(),
    "vllm-0.28.0-schema-with-ignore-eos": {"server-error"},
}


def test_every_recording_is_judged_and_they_stay_small():
    assert {path.name.removesuffix(".db.xz") for path in FOLDER.iterdir()} == ERRORS.keys()
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 2_000_000


@pytest.mark.parametrize("name", ERRORS)
def test_it_finds_the_known_defects_and_nothing_else(name, tmp_path):
    (tmp_path / "run.db").write_bytes(lzma.decompress((FOLDER / f"{name}.db.xz").read_bytes()))
    record = read_record(judge_folder(tmp_path, tmp_path / "judged", []))
    assert {finding.code for finding in record.findings if finding.severity == "error"} == ERRORS[name]
    assert record.verdict == ("fail" if ERRORS[name] else "pass")
