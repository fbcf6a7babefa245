"""Turns curl commands, as pasted from a bug report, into a profile."""

import os
import re
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from loadchaos.apis import APIS, api_of, path_of
from loadchaos.data.errors import UsageError
from loadchaos.data.profile import Profile, Target, Workload
from loadchaos.data.redact import Redactor, looks_secret
from loadchaos.inputs.curl import body_of, options_of
from loadchaos.inputs.shell import SUBSTITUTION, Command, find_commands
from loadchaos.profile.secrets import find_secrets, without_scheme
from loadchaos.profile.write import dump_profile

_DATA = ("data", "data-raw", "data-binary", "data-ascii", "json")
_AS_HEADER = {"cookie": "Cookie", "user-agent": "User-Agent"}
_NOT_IMPORTED = ("cacert", "cert", "key", "proxy", "resolve", "config", "x", "E", "K")
_AUTOMATIC_HEADERS = re.compile(r"content-(type|length)|accept(-encoding)?|connection|transfer-encoding|expect")
_APIS_BY_PATH = {path_of(api).removeprefix("/v1"): api for api in APIS}
_ENDPOINT = re.compile(rf"(?P<root>.*?)(?P<version>/v1)?(?P<path>{'|'.join(_APIS_BY_PATH)})/?(?P<query>\?.*)?")
_KEY_VARIABLE = Target().api_key_env


class _Request(Struct, frozen=True):
    target: Target
    workload: Workload


def import_curl(text: str, label: str, folder: Path, url: str = "") -> tuple[str, list[str]]:
    """The profile's YAML, and warnings. `@file` is looked for in `folder`, then in the working directory."""
    importer = _Importer(folder)
    commands = find_commands(text, "curl", label, importer.variable)
    requests = [request for command in commands if (request := importer.request(command))]
    if not requests:
        nothing = f"{label}: no curl command here posts a JSON body to {', '.join(map(path_of, APIS))}"
        raise UsageError("\n  ".join([nothing, *importer.warnings]))
    return importer.profile(requests, url), importer.warnings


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
        return _Request(target, Workload("custom", api=api or "chat", headers=headers, body=body))

    def profile(self, requests: list[_Request], url: str) -> str:
        target = requests[0].target
        if not url and any(request.target.url != target.url for request in requests):
            self.warnings.append("the commands go to different servers; the profile names the first")
        shared = {
            name: value
            for name, value in requests[0].workload.headers.items()
            if all(request.workload.headers.get(name) == value for request in requests)
        }
        workloads = [
            replace(
                workload, name=f"curl-{number}", headers={n: v for n, v in workload.headers.items() if n not in shared}
            )
            for number, workload in enumerate((request.workload for request in requests), 1)
        ]
        profile = Profile(target=replace(target, url=url or target.url, headers=shared), workloads=workloads)
        literal = {secret: name for secret, name in find_secrets(profile, {}).items() if self._mark not in secret}
        return dump_profile(profile, Redactor(literal | self._placeholders))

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
