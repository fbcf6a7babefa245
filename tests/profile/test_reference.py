"""The reference, the JSON Schema and the bundled profiles keep up with the code."""

import json
import re
from pathlib import Path

import jsonschema_rs
import pytest
from ruamel.yaml import YAML

from loadchaos.data.profile import Profile
from loadchaos.profile.catalog import bundled_profiles
from loadchaos.profile.keys import fields_of, sections
from loadchaos.profile.schema import profile_schema

DOCS = Path(__file__).parents[2] / "docs"
REFERENCE = (DOCS / "profile.md").read_text(encoding="utf-8")
EXAMPLES = {f"example-{n}": text for n, text in enumerate(re.findall(r"```yaml\n(.*?)```", REFERENCE, re.DOTALL), 1)}
PROFILES = EXAMPLES | {name: path.read_text(encoding="utf-8") for name, path in bundled_profiles().items()}
VALIDATOR = jsonschema_rs.validator_for(profile_schema())


def test_every_key_has_a_row():
    tables = [set(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) for table in REFERENCE.split("\n\n")]
    missing = {
        key: min((fields_of(section).keys() - table for table in tables), key=len) for key, section in sections(Profile)
    }
    assert {name: keys for name, keys in missing.items() if keys} == {}


def test_the_schema_file_is_current():
    saved = json.loads((DOCS / "profile.schema.json").read_text(encoding="utf-8"))
    assert saved == json.loads(json.dumps(profile_schema())), "run: loadchaos schema > docs/profile.schema.json"


@pytest.mark.parametrize("name", PROFILES)
def test_profiles_fit_the_schema_and_load_back(load, name):
    loaded = load(PROFILES[name])
    assert load(loaded.yaml).profile == loaded.profile
    for text in (PROFILES[name], loaded.yaml):
        assert [str(error) for error in VALIDATOR.iter_errors(YAML(typ="safe", pure=True).load(text))] == []


@pytest.mark.parametrize("profile", [{"laod": {}}, {"chaos": {"cancel": 30}}, {"load": {"duration": "soon"}}])
def test_the_schema_refuses_mistakes(profile):
    assert not VALIDATOR.is_valid(profile)
