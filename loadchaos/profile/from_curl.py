"""Turns curl commands, as pasted from a bug report, into a profile."""

import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from loadchaos.apis import APIS, FOR_WORKLOADS, api_of, path_of, with_model
from loadchaos.data.credentials import looks_secret, without_scheme
from loadchaos.data.errors import UsageError
from loadchaos.data.op import Cue, Op
from loadchaos.data.profile import Chaos, Load, Profile, Script, Target, Workload
from loadchaos.data.redact import Redactor
from loadchaos.profile.secrets import find_secrets
from loadchaos.profile.write import dump_profile
from loadchaos.traffic.inputs.curl import body_of, options_of
from loadchaos.traffic.inputs.timeline import Command, Moment, find_commands, with_timeout
from loadchaos.traffic.inputs.words import SUBSTITUTION

_DATA = ("data", "data-raw", "data-binary", "data-ascii", "json")
_AS_HEADER = {"cookie": "Cookie", "user-agent": "User-Agent"}
_NOT_IMPORTED = ("cacert", "cert", "key", "proxy", "resolve", "config", "x", "E", "K")
_AUTOMATIC_HEADERS = re.compile(r"content-(type|length)|accept(-encoding)?|connection|transfer-encoding|expect")
_APIS_BY_PATH = {path_of(api).removeprefix("/v1"): api for api in FOR_WORKLOADS}
_ENDPOINT = re.compile(rf"(?P<root>.*?)(?P<version>/v1)?(?P<path>{'|'.join(_APIS_BY_PATH)})/?(?P<query>\?.*)?")
_MOST_STEPS = 2000
_SAFETY_TIMEOUT_S = 30.0
"""A longer timeout is there to end a stuck command, and is not meant to cancel a request."""
_KEY_VARIABLE = Target().api_key_env


class _Request(Struct, frozen=True):
    target: Target
    workload: Workload
    command: Command


def import_curl(text: str, label: str, folder: Path, url: str = "") -> tuple[str, list[str]]:
    """The profile's YAML, and warnings. `@file` is looked for in `folder`, then in the working directory."""
    importer = _Importer(folder)
    commands = find_commands(text, label, importer.variable, importer.warnings)
    requests = {at: request for at, command in enumerate(commands) if (request := importer.request(command))}
    if not requests:
        nothing = f"{label}: no curl command here posts a JSON body to {', '.join(map(path_of, APIS))}"
        raise UsageError("\n  ".join([nothing, *importer.warnings]))
    return importer.profile(requests, commands, url), list(dict.fromkeys(importer.warnings))


class _Importer:
    def __init__(self, folder: Path) -> None:
        self.warnings: list[str] = []
        self._folder = folder
        # A variable is replaced by a unique word, which the writer later turns into ${NAME} as it does a secret.
        self._mark = f"v{os.urandom(6).hex()}"
        self._placeholders: dict[str, str] = {}

    def variable(self, name: str) -> str:
        word = f"{self._mark}{name}{self._mark}"
        self._placeholders[word] = f"${{{name}}}"
        return word

    def request(self, command: Command) -> _Request | None:
        options = list(options_of(command.words))
        urls = [value for name, value in options if name == "url"]
        for seconds in (value for name, value in options if name == "max-time"):
            command = with_timeout(command, seconds)
        endpoint = next(filter(None, map(_ENDPOINT.fullmatch, urls)), None)
        data = [(name, value) for name, value in options if name in _DATA]
        if not data or not (endpoint or any(url.endswith(self._mark) for url in urls)):
            self._warn(command, "skipped, as it posts nothing to an endpoint that loadchaos tests")
            return None
        body = body_of(command, *data[-1], self._folder, self.warnings)
        url = endpoint["root"] + (endpoint["query"] or "") if endpoint else urls[0]
        if endpoint and not endpoint["version"] and not endpoint["root"].endswith(self._mark):
            self._warn(command, "the URL has no /v1, which loadchaos adds; check target.url")
        for name, value in options:
            if name in _NOT_IMPORTED:
                self._warn(command, f"the option {name} is not imported; see the keys under target")
            elif name == "user":
                login = value if self._mark in value.partition(":")[2] else self.variable("SERVER_LOGIN")
                scheme, slashes, rest = url.rpartition("://")
                url = f"{scheme}{slashes}{login}@{rest}"
        if any(self._mark + SUBSTITUTION in word for word in command.words):
            self._warn(command, f"$(...) is not run; the variable {SUBSTITUTION} stands for it")
        headers, key_variable = self._headers(options)
        model = body.get("model")
        target = Target(
            url=url,
            model=model if isinstance(model, str) else "",
            api_key_env=key_variable,
            insecure=("insecure", "") in options,
        )
        api = _APIS_BY_PATH[endpoint["path"]] if endpoint else api_of(body)
        return _Request(target, Workload("custom", api=api or "chat", headers=headers, body=body), command)

    def profile(self, by_place: dict[int, _Request], commands: list[Command], url: str) -> str:
        requests = list(by_place.values())
        target = requests[0].target
        if not url and any(request.target.url != target.url for request in requests):
            self.warnings.append("the commands go to different servers; the profile names the first")
        if any(request.target.model not in ("", target.model) for request in requests):
            target = replace(target, model="")  # Each request then keeps its own.
        shared = {
            name: value
            for name, value in requests[0].workload.headers.items()
            if all(request.workload.headers.get(name) == value for request in requests)
        }
        target = replace(target, url=url or target.url, headers=shared)
        profile = self._traffic(by_place, commands, Profile(target=target))
        literal = {secret: name for secret, name in find_secrets(profile, {}).items() if self._mark not in secret}
        return dump_profile(profile, Redactor(literal | self._placeholders))

    def _traffic(self, by_place: dict[int, _Request], commands: list[Command], profile: Profile) -> Profile:
        """Workloads, unless the commands' order or timing matters, which only a script can keep."""
        requests, starts = list(by_place.values()), _starts(by_place, commands)
        workloads = [_without_headers(each.workload, profile.target.headers) for each in requests]
        distinct = list({msgspec.json.encode(each): each for each in workloads}.values())
        is_looped, leaves = any(each.command.is_repeated for each in requests), [self._leave(r) for r in requests]
        at_once = sum(start.after is None for start in starts)
        has_pauses = len(requests) > 1 and any(start.delay for start in starts[1:])
        if any(leaves) or has_pauses or (is_looped and len(distinct) > 1):
            if len(requests) > _MOST_STEPS:
                where = requests[_MOST_STEPS].command.where
                raise UsageError(
                    f"{where}: a script may have {_MOST_STEPS:,} requests; shorten the loop, or use a file"
                )
            names = {place: f"curl-{number}" for number, place in enumerate(by_place, 1)}
            steps = []
            for name, workload, start, leave in zip(names.values(), workloads, starts, leaves, strict=True):
                cue = (
                    Cue(delay=start.delay) if start.after is None else Cue("end", names[start.after], delay=start.delay)
                )
                step = Op(workload.body or {}, name, workload.api, workload.headers, cue, leave)
                steps.append(with_model(step, "") if profile.target.model else step)
            return replace(profile, scripts=[Script(steps, "pasted")])
        profile = replace(profile, workloads=[replace(each, name=f"curl-{n}") for n, each in enumerate(distinct, 1)])
        if is_looped or 1 < at_once == len(requests):
            load = Load(requests=len(requests) if len(distinct) == 1 else None, concurrency=at_once)
            return replace(profile, load=load, chaos=Chaos(cancel=0))
        if at_once > 1 or len({start.after for start in starts}) < len(starts):
            self.warnings.append("some commands run in the background; the profile mixes all of them as workloads")
        return profile

    def _leave(self, request: _Request) -> Cue | None:
        seconds = request.command.timeout_s
        if seconds and seconds >= _SAFETY_TIMEOUT_S:
            self._warn(request.command, f"its timeout of {seconds:g} s is left out; `patience` limits a wait")
        return Cue("sent", delay=seconds) if seconds and seconds < _SAFETY_TIMEOUT_S else None

    def _warn(self, command: Command, message: str) -> None:
        self.warnings.append(f"{command.where}: {message}")

    def _headers(self, options: list[tuple[str, str]]) -> tuple[dict[str, str], str]:
        """The headers to keep, and the variable that holds the key."""
        lines = [value for name, value in options if name == "header"]
        lines += [f"{_AS_HEADER[name]}: {value}" for name, value in options if name in _AS_HEADER]
        lines += [f"Authorization: Bearer {value}" for name, value in options if name == "oauth2-bearer"]
        headers, key_variable = {}, _KEY_VARIABLE
        for line in lines:
            name, _, value = (part.strip() for part in line.partition(":"))
            secret = without_scheme(value)
            if not value or _AUTOMATIC_HEADERS.fullmatch(name.lower()):
                continue
            if name.lower() == "authorization" and value.lower().startswith("bearer"):
                placeholder = self._placeholders.setdefault(secret, f"${{{_KEY_VARIABLE}}}")
                key_variable = placeholder[2:-1].replace(SUBSTITUTION, _KEY_VARIABLE)
            elif looks_secret(name) and self._mark not in value:
                stem = re.sub(r"\W", "_", name.upper())
                taken = sum(used.startswith(f"${{{stem}") for used in set(self._placeholders.values()))
                placeholder = self._placeholders.setdefault(
                    secret, f"${{{stem}_{taken + 1}}}" if taken else f"${{{stem}}}"
                )
                headers[name] = value.removesuffix(secret) + self.variable(placeholder[2:-1])
            else:
                headers[name] = value
        return headers, key_variable


def _without_headers(workload: Workload, shared: dict[str, str]) -> Workload:
    return replace(workload, headers={name: value for name, value in workload.headers.items() if name not in shared})


def _starts(by_place: dict[int, _Request], commands: list[Command]) -> list[Moment]:
    """When each request starts. A command that was skipped, such as a look at /health, takes no time."""
    starts = []
    for request in by_place.values():
        after, delay = request.command.start
        while after is not None and after not in by_place:
            earlier: Moment = commands[after].start
            after, delay = earlier.after, delay + earlier.delay
        starts.append(Moment(after, round(delay, 6)))
    return starts
