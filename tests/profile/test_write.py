"""What is written loads back the same."""

from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loadchaos.data.op import Cue, Op
from loadchaos.data.profile import Profile, Script
from loadchaos.data.redact import Redactor
from loadchaos.profile.load import load_profile
from loadchaos.profile.spelling import read_duration, write_duration
from loadchaos.profile.write import dump_profile

AWKWARD = ["${HOME}", "$${X}", "${", "${A:-b}", "null", "1e3", "<<", "a: b #c", "\x85", "\u2028", "\ufeff", " " * 120]
CHARACTERS = "a0 \0\t\n\r\x7f\\\"'${}[]:,#&*é😀"
TEXT = st.lists(st.sampled_from(AWKWARD) | st.sampled_from(CHARACTERS), max_size=5).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=6)


def scripted(*steps: Op) -> Profile:
    return Profile(seed=1, scripts=[Script(list(steps), name="s")])


@settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(TEXT, VALUES, max_size=3), st.floats(0, 1e6))
def test_any_body_loads_back(body, delay):
    profile = scripted(Op(body, name="a", leave=Cue(delay=delay)), Op({}, name="no", start=Cue(of="a"), tags=("n",)))
    Path("p.yaml").write_text(dump_profile(profile, Redactor({})), encoding="utf-8")
    assert load_profile("p.yaml", need_url=False).profile == profile


def test_durations_are_readable_and_exact():
    spellings = ["0s", "1.5ms", "250ms", "1.5s", "90s", "2m", "1h30m", "8h"]
    assert [write_duration(read_duration(text)) for text in spellings] == spellings


def test_a_stored_placeholder_stays_a_variable():
    profile = scripted(Op({"prompt": "${OTHER}"}, headers={"X-Key": "${KEY}"}))
    yaml = dump_profile(profile, Redactor({"0123456789": "${KEY}"}))
    assert '"${KEY}"' in yaml
    assert '"$${OTHER}"' in yaml


def test_defaults_are_left_out():
    assert dump_profile(Profile(seed=3), Redactor({})) == "seed: 3\n"
