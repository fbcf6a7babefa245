"""What tells two long messages apart is often at their end."""

import json

import pytest
from judge.test_same_fault import CUDA, WORDS, failing, verdicts

from loadchaos.apis.errors import read_refusal


def traceback(exception, frames=WORDS[:12]):
    lines = (f'  File "/opt/engine/{name}.py", line 7, in {name}\n    return self.{name}(batch)\n' for name in frames)
    last = '  File "/opt/engine/core.py", line 90, in step\n    self.run(overloaded_args)\n'
    return f"Traceback (most recent call last):\n{''.join(lines)}{last}{exception}"


def read(message, as_json=True):
    body = json.dumps({"error": {"message": message}}) if as_json else message
    return read_refusal(body.encode(), 500).message


@pytest.mark.parametrize("as_json", [True, False])
@pytest.mark.parametrize("depth", [12, 400])
def test_a_traceback_is_known_by_its_exception_and_not_by_the_way_there(depth, as_json):
    old = failing(read(traceback("KeyError: 'tools'", WORDS[:depth]), as_json))
    moved = failing(read(traceback("KeyError: 'tools'", WORDS[5 : depth + 9]), as_json))
    other = failing(read(traceback(f"RuntimeError: {CUDA}", WORDS[:depth]), as_json))
    assert verdicts(old, moved) == ("pass", "pass")
    assert verdicts(old, other) == ("fail", "fail")
    assert "illegal memory" in other[0].title and "illegal memory" in other[0].seen


@pytest.mark.parametrize("words", [150, 3000])
def test_a_long_message_counts_to_its_end_wherever_its_numbers_move_the_cut(words):
    def message(number, end):
        return read(f"Request {number} failed: {' '.join(WORDS[:words])} after {number} steps: {end}")

    assert len(failing(message(1, CUDA), message(123456789, CUDA))) == 1
    assert len(failing(message(1, CUDA), message(1, "no free block"))) == 2


@pytest.mark.parametrize("shift", range(12))
def test_the_cut_splits_no_word(shift):
    message = read("x" * shift + " Kq7vWx2nJht" * 1000 + " " + "x" * shift)
    assert set(message.split()) - {"x" * shift} == {"Kq7vWx2nJht", "…"}
