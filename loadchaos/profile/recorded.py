"""The profile that a run recorded, read for what must stay out of any later output."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from loadchaos.data import outlet
from loadchaos.data.errors import UsageError
from loadchaos.data.profile import Profile
from loadchaos.data.redact import Redactor
from loadchaos.data.units import Json
from loadchaos.profile.convert import Conversion
from loadchaos.profile.mistakes import Mistakes, Place
from loadchaos.profile.secrets import Known, find_secrets, secrets_in_body
from loadchaos.profile.tree import parse_yaml
from loadchaos.profile.variables import REFERENCE, SECRET_PREFIX
from loadchaos.traffic.inputs.requests_file import RequestsFile


def recorded_profile(profile_yaml: str) -> Conversion:
    """As much of it as can be read here and now. Its variables may be unset, and its files gone."""
    # With an empty default, a variable that is not set leaves the rest of its value readable.
    lenient = REFERENCE.sub(
        lambda found: f"${{{found['name']}:-}}" if found["name"] and found["default"] is None else found[0],
        profile_yaml,
    )
    mistakes = Mistakes()
    return Conversion(parse_yaml(lenient, Place("the run's profile", Path.cwd(), line=1), mistakes), mistakes)


def recorded_redactor(
    profile_yaml: str, checks: list[str] | None = None, bodies: Iterable[Json] | None = None
) -> Redactor:
    """Hides what the run hid, as far as this environment and the requests files still hold it.

    `checks` are those that will run now: like a command, they can read the whole environment. `bodies` are searched in
    place of the files.
    """
    conversion = recorded_profile(profile_yaml)
    profile = replace(conversion.profile, checks=checks or conversion.profile.checks)
    if bodies is None:
        bodies = _bodies_in_files(profile)
    in_files = (secret for body in bodies for secret in secrets_in_body(body))
    exported = {value: f"${{{name}}}" for name, value in os.environ.items() if name.startswith(SECRET_PREFIX)}
    redactor = Redactor(find_secrets(profile, conversion.templates, in_files, Known(exported, ())))
    outlet.register(redactor.output)
    return redactor


def own_bodies(profile: Profile) -> Iterator[Json]:
    """Every request body, and part of one, that the user wrote."""
    yield profile.target.extra
    for workload in profile.workloads:
        yield from (workload.body or {}, workload.extra)
    for script in profile.scripts:
        yield from (step.body for step in script.requests)
    yield from _bodies_in_files(profile)


def _bodies_in_files(profile: Profile) -> Iterator[Json]:
    for path in dict.fromkeys(workload.file for workload in profile.workloads if Path(workload.file).is_file()):
        with suppress(UsageError):
            yield from RequestsFile(path).bodies()
