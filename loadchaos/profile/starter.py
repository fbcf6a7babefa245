"""The commented profiles that `init` writes."""

import re
from pathlib import Path

from loadchaos.data.address import parse_address
from loadchaos.data.errors import UsageError
from loadchaos.data.profile import Profile, Target
from loadchaos.data.redact import Redactor
from loadchaos.profile.catalog import bundled_profiles
from loadchaos.profile.mistakes import suggest
from loadchaos.profile.secrets import find_secrets
from loadchaos.profile.variables import escape
from loadchaos.profile.write import quote
from loadchaos.traffic.inputs.text import read_text

_HEAD = """\
# A loadchaos profile. Check it with `loadchaos validate FILE`, and run it with `loadchaos run FILE`.
# Every key has a default; `loadchaos schema` describes them all.

"""
_TARGET = """\
target:
  {url}
  # model: my-model                           # the default is the first of /v1/models
  # api_key_env: MY_API_KEY                   # the default is OPENAI_API_KEY
  # launch: vllm serve my-model --port 8000   # loadchaos starts, watches and restarts it
  # log: server.log                           # or follows the log of a server started elsewhere

"""
_NO_URL = "# url: http://127.0.0.1:8000                # or give --url; there is no default"
_FROM_CURL = "# Made from curl commands. Check that target.url is a server that you may test.\n"
_AFTER_CURL = """
# The defaults, to change:
# load: {duration: 1m, concurrency: 8}   # or rate: 20 (a second), or requests: 100
# chaos: {cancel: 30%}                   # the share of requests whose client leaves; 0 lets all finish
"""


def starter_from_bundled(name: str, url: str = "") -> str:
    """The bundled file's own text, so that its comments are kept."""
    bundled = bundled_profiles()
    if name.lower() not in bundled:
        raise UsageError(f"--from: no bundled profile is called {name}; {suggest(name, bundled)}")
    text = read_text(bundled[name.lower()], name)
    redactor = Redactor(find_secrets(Profile(target=Target(url=_checked(url))), {}))
    entry = f"url: {quote(redactor.text(escape(url.strip())))}" if url else ""
    section = re.search(r"^target:(?: *(?P<flow>\{)|.*\n(?=(?:\s*#.*\n)*(?P<indent> *)))", text, re.MULTILINE)
    if not section:
        return _HEAD + _TARGET.format(url=entry or _NO_URL) + text
    if entry:
        entry = f"{entry}, " if section["flow"] else f"{section['indent'] or '  '}{entry}\n"
    return _HEAD + text[: section.end()] + entry + text[section.end() :]


def starter_from_curl(text: str, label: str, folder: Path, url: str = "") -> tuple[str, list[str]]:
    """The profile, and warnings."""
    from loadchaos.profile.from_curl import import_curl  # Only this loads the shell's parser.

    yaml, warnings = import_curl(text, label, folder, _checked(url))
    has_defaults = not re.search("^(load|scripts):", yaml, re.MULTILINE)
    return _HEAD + _FROM_CURL + yaml + _AFTER_CURL * has_defaults, warnings


def _checked(url: str) -> str:
    try:
        if url:
            parse_address(url)
    except ValueError as error:
        raise UsageError(f"--url: not a usable URL: {error}") from None
    return url.strip()
