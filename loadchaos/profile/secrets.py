"""Find a profile's secrets, and give each the variable that stands for it in everything written."""

import os
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any
from urllib.parse import unquote, unquote_plus

from msgspec import to_builtins

from loadchaos.apis import settings_in
from loadchaos.data.address import parse_address
from loadchaos.data.profile import Profile
from loadchaos.data.redact import SHORTEST_SECRET, looks_secret
from loadchaos.data.units import NAME
from loadchaos.profile.mistakes import Key
from loadchaos.profile.passwords import logins_in, passwords_in
from loadchaos.profile.variables import REFERENCE, SECRET_PREFIX, names_in

_SCHEME = re.compile(r"^(bearer|basic|token|api-?key)\s+", re.IGNORECASE)
_URL = re.compile(r"\b[a-z][a-z0-9+]{1,15}://[^\s'\"]+", re.IGNORECASE)
_SHELL_VARIABLE = re.compile(rf"\$\{{?({NAME})")
_SHORTEST_GUESS = 16
"""Where only its surroundings suggest that a value is secret, a short one is more likely an ordinary word."""


def without_scheme(value: str) -> str:
    """The key in `Bearer KEY`. Hiding it hides both forms."""
    return _SCHEME.sub("", value.strip())


def find_secrets(profile: Profile, templates: Mapping[Key, str]) -> dict[str, str]:
    """Each secret with its placeholder: the variable that it came from, or a new one."""
    targets = [profile.target, *filter(None, [profile.against])]
    commands = [command for each in targets for command in (each.launch, each.restart, *each.logs.values())]
    key_variables = [each.api_key_env for each in targets]
    notes = [note for each in targets for note in each.notes.items()]
    used = [name for template in templates.values() for name in names_in(template)]
    used += [name for command in commands for name in _SHELL_VARIABLE.findall(command)]
    values = {name: value for name in [*key_variables, *used] if (value := os.environ.get(name, "").strip())}
    if any(commands) or profile.checks:
        # A command inherits the whole environment, and may print it.
        values |= {
            name: value.strip()
            for name, value in sorted(os.environ.items())
            if looks_secret(name) and len(value) >= _SHORTEST_GUESS and not value.startswith("/")
        }

    found = [*_in_data(to_builtins(profile), ()), *_in_webhook(profile.notify.webhook)]
    for text in [*commands, *(text for _, text in notes)]:
        found += _in_words(text)
    found += [value for label, value in notes if looks_secret(label)]
    for name, value in values.items():
        if name in key_variables or name.startswith(SECRET_PREFIX) or looks_secret(name):
            found += _in_webhook(value) if _URL.match(value) else [without_scheme(value)]
    defaults = [match for text in templates.values() for match in REFERENCE.finditer(text) if match["default"]]
    found += [match["default"] for match in defaults if looks_secret(match["name"])]
    # What fills a part of a secret, as in `user:${PW}`, is as secret as the whole; a URL's host is not.
    wholes = [secret for secret in found if not _URL.match(secret)]
    parts = [*values.values(), *(match["default"] for match in defaults)]
    found += [part for part in parts if any(part in whole for whole in wholes)]

    sources = {value: name for name, value in reversed(values.items())}
    fresh = (name for number in count(1) if (name := f"{SECRET_PREFIX}{number}") not in used)
    secrets = dict.fromkeys(secret for secret in found if len(secret) >= SHORTEST_SECRET)
    return {secret: f"${{{sources.get(secret) or next(fresh)}}}" for secret in secrets}


def _in_data(value: Any, key: Key) -> Iterator[str]:
    if isinstance(value, dict):
        # Prompts and schemas are the traffic under test, and must be recorded as they are.
        is_body = key[-1:] in (("body",), ("extra",)) and not {"body", "extra"} & set(key[:-1])
        for name, item in (settings_in(value) if is_body else value).items():
            if name != "expect" or "headers" in key:
                yield from _in_data(item, (*key, name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _in_data(item, key)
    elif isinstance(value, str) and value:
        name = str(key[-1])
        if {"headers", "extra", "body"} & set(key) and looks_secret(name):
            yield without_scheme(value)
            if name.lower() == "cookie":
                yield from re.findall(rf"=([^;]{{{_SHORTEST_GUESS},}})", value)
        elif key[0] in ("target", "against") and name.endswith("url"):
            yield from _in_url(value)
        elif key[-1] not in ("launch", "restart") and "logs" not in key:
            for url in _URL.findall(value):
                yield from _in_url(url)


def _in_url(url: str) -> Iterator[str]:
    """A URL's credentials, in each form in which they are sent, and the values of its secret parameters."""
    address, _, query = url.partition("?")
    credentials = re.split("[/#]", address.split("://", 1)[-1])[0].rpartition("@")[0]
    if credentials:
        password = credentials.partition(":")[2]
        secret = password if len(password) >= SHORTEST_SECRET else credentials
        yield from (secret, unquote(secret))
        with suppress(ValueError):
            yield without_scheme(parse_address(f"http://{credentials}@host").authorization)
    for name, value in re.findall(r"(?:^|&)([^=&]+)=([^&#]*)", query):
        if looks_secret(name) or name == "code":
            yield from (value, unquote_plus(value))


def _in_login(login: str) -> Iterator[str]:
    """`user:password`, and the form in which Basic authentication sends it."""
    _, colon, password = login.partition(":")
    if colon:
        yield password if len(password) >= SHORTEST_SECRET or password.startswith("$") else login
        yield b64encode(login.encode(errors="replace")).decode()


def _in_webhook(url: str) -> Iterator[str]:
    """A webhook's path is its password, and an error message may quote the path alone."""
    path = "".join(url.split("://", 1)[-1].partition("/")[1:])
    yield from (url, path if len(path) >= _SHORTEST_GUESS else "", *_in_url(url))


def _in_words(text: str) -> Iterator[str]:
    words = [secret for url in _URL.findall(text) for secret in _in_url(url)]
    words += [without_scheme(value) for value in passwords_in(text)]
    words += [secret for login in logins_in(text) for secret in _in_login(login)]
    for word in words:
        if variables := _SHELL_VARIABLE.findall(word) if re.search(r"^\$|\$\{|:\$", word) else []:
            yield from (os.environ.get(name, "").strip() for name in variables)
            yield from (match["default"] or "" for match in REFERENCE.finditer(word))
        elif not word.startswith(("$(", "`")):
            yield word
