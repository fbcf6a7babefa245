"""Where the profiles of two runs differ."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from loadchaos.data.record import Run

# Profile keys, by prefix: those that are meant to differ between runs, and those that set the speed.
_INCIDENTAL = ("seed", "description", "notify", "target")
_SHAPING = ("mode", "load", "workloads", "scripts", "chaos", "target.extra")
_LENGTH = ("load.duration", "load.requests")


def differing_keys(old: Run, new: Run) -> list[str]:
    """Without those that are meant to differ."""
    was, now = _settings(old.profile_yaml), _settings(new.profile_yaml)
    keys = sorted(key for key in was.keys() | now.keys() if was.get(key) != now.get(key))
    return [key for key in keys if key.startswith(_SHAPING) or not key.startswith(_INCIDENTAL)]


def loads_differ(old: Run, new: Run) -> bool:
    """Whether they differ in more than their length."""
    if any(key.startswith(_SHAPING) and key not in _LENGTH for key in differing_keys(old, new)):
        return True
    # Profiles that read alike may have taken their level of load from a variable.
    profiles = [run.judged_by for run in (old, new) if run.judged_by]
    levels = {(profile.load.concurrency, profile.load.rate, profile.chaos.cancel) for profile in profiles}
    return len(levels) > 1


def _settings(profile_yaml: str) -> dict[str, Any]:
    """By dotted key, two levels deep."""
    try:
        profile = YAML(typ="safe", pure=True).load(profile_yaml)
    except YAMLError:
        profile = None  # Redaction can break the quoting.
    if not isinstance(profile, dict):
        return {"load": profile_yaml}
    flat: dict[str, Any] = {}
    for key, value in profile.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat[str(key)] = value
    return flat
