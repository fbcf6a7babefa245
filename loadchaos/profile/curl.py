"""curl commands, as pasted from a bug report, become a profile."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from loadchaos.data.errors import UsageError
from loadchaos.data.profile import Profile, Target, Workload
from loadchaos.data.redact import Redactor
from loadchaos.data.units import Json
from loadchaos.inputs.shell import SUBSTITUTION, Command, find_commands
from loadchaos.inputs.text import read_text
from loadchaos.profile.secrets import find_secrets, looks_secret, without_scheme
from loadchaos.profile.write import dump_profile

_SHORT = {"H": "header", "d": "data", "u": "user", "k": "insecure", "b": "cookie", "A": "user-agent"}
_SHORT_WITH_VALUE = "HdubAXoemwxEFTcCDKrUYyz"
_DATA = ("data", "data-raw", "data-binary", "data-ascii", "json")
_AS_HEADER = {"cookie": "Cookie", "user-agent": "User-Agent"}
_LONG_WITH_VALUE = re.compile(
    r"header|url|user|cookie|user-agent|oauth2-bearer|json|data.*|request|output|write-out|max-time|.*-timeout|retry"
    r"|retry-delay|referer|proxy|proxy-user|noproxy|resolve|cacert|capath|cert|key|form|dump-header|limit-rate|config"
)
_NOT_IMPORTED = ("cacert", "cert", "key", "proxy", "resolve", "config", "x", "E", "K")
_AUTOMATIC_HEADERS = re.compile(r"content-(type|length)|accept(-encoding)?|connection|transfer-encoding|expect")
_ENDPOINT = re.compile(r"(?P<root>.*?)(?P<version>/v1)?(?P<chat>/chat)?/completions/?(?P<query>\?.*)?")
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
        nothing = f"{label}: no curl command here posts a JSON body to /v1/chat/completions or /v1/completions"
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
        options = list(_options(command.words))
        urls = [value for name, value in options if name == "url"]
        endpoint = next(filter(None, map(_ENDPOINT.fullmatch, urls)), None)
        data = [(name, value) for name, value in options if name in _DATA]
        if not data or not (endpoint or any(url.endswith(self._mark) for url in urls)):
            self._warn(command, "skipped, as it posts nothing to a completions endpoint")
            return None
        body = self._body(command, *data[-1])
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
        is_chat = endpoint["chat"] if endpoint else "messages" in body
        return _Request(
            target, Workload("custom", api="chat" if is_chat else "completions", headers=headers, body=body)
        )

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

    def _body(self, command: Command, option: str, text: str) -> Json:
        def last_wins(pairs: list[tuple[str, Any]]) -> Json:
            for name, times in Counter(name for name, _ in pairs).items():
                if times > 1:
                    self._warn(command, f'"{name}" is repeated in the JSON; the last one is kept')
            return dict(pairs)

        if text == "@-":
            if command.stdin is None:
                raise UsageError(f"{command.where}: the body comes from a pipe; save it in a file and write -d @FILE")
            text = command.stdin
        elif text.startswith("@") and option != "data-raw":
            path = self._folder / text[1:]
            text = read_text(path if os.path.exists(path) else Path(text[1:]), f"{command.where}: {text[1:]}")
        try:
            body = json.loads(
                text, object_pairs_hook=last_wins, strict=False, parse_float=_finite, parse_constant=_finite
            )
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{command.where}: the body is not valid JSON: {error}") from None
        if not isinstance(body, dict) or not {"messages", "prompt"} & body.keys():
            raise UsageError(f"{command.where}: the body must be a JSON object with messages or prompt")
        return body


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each option by its long name, with its value; a bare word is a `url`."""
    rest = iter(words)
    for word in rest:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            yield name, next(rest, "") if not equals and _LONG_WITH_VALUE.fullmatch(name) else value
        elif word.startswith("-"):
            for position, letter in enumerate(word[1:], 2):
                if letter in _SHORT_WITH_VALUE:
                    yield _SHORT.get(letter, letter), word[position:] or next(rest, "")
                    break
                yield _SHORT.get(letter, letter), ""
        else:
            yield "url", word
