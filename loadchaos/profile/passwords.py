"""Where shell commands take a password.

These are patterns and not a shell's parser, so that a command quoted inside another is searched too.
"""

import re
from collections.abc import Iterator

from loadchaos.data.redact import looks_secret

_GAP = r"(?:[ \t]|\\\n)+"
_WORD = r"""(?:\\?"[^"]*"|'[^']*'|(?:\\[^\n"]|[^\s'"\\;&|<>()])+)"""
_OTHER_WORDS = rf"""(?:{_GAP}(?:"[^"]*"|'[^']*'|[^\s;&|'"])++)*?{_GAP}"""
"""Any further words of the same command."""
_VALUE = rf"(?P<value>{_WORD})"

_NAMED_VALUES = [
    re.compile(rf"(?<![\w-])--?(?P<name>[A-Za-z][\w-]*)(?=(?:\s|\\\n)+(?!-){_VALUE})"),
    re.compile(rf"(?<![\w-])(?P<name>[\w-]+)=(?={_VALUE})"),
    re.compile(rf"""(?<![\w-])(?P<name>[\w-]+)["']?: *(?=(?i:bearer +|basic +|token +)?{_VALUE})"""),
]
"""`--api-key X`, `HF_TOKEN=X` and `Authorization: Bearer X`."""
_KEY_LIST = re.compile(rf"--api[-_]?keys?((?:(?:{_GAP}|=)(?!-){_WORD})+)")
"""vLLM takes several keys as words, and llama.cpp with commas between them."""
_SHORT_FLAGS = [
    re.compile(rf"(?<![\w-]){before}(?!-){_VALUE}")
    for before in (
        rf"-hft{_GAP}",
        rf"sshpass(?:{_GAP}(?:-v|-P\s*{_WORD}))*{_GAP}-v?p(?:{_GAP})?",
        rf"(?:docker|podman|nerdctl|buildah|skopeo|helm|oras|crane|oc|az)(?:{_GAP}\w+)?{_GAP}login{_OTHER_WORDS}"
        rf"-p(?:{_GAP}|=)?",
        rf"(?:mysql\w*|mariadb){_OTHER_WORDS}-p",
        rf"mongo(?:sh|dump|restore)?{_OTHER_WORDS}-p{_GAP}",
        rf"(?:redis|valkey)-cli{_OTHER_WORDS}-a{_GAP}",
        rf"ipmitool{_OTHER_WORDS}-P(?:{_GAP})?",
    )
]
"""A letter means a password only to certain programs: `mkdir -p` and `docker run -p` take none."""
_PIPED = re.compile(rf"\b(?:echo|printf)(?:{_GAP}{_WORD})*?{_GAP}{_VALUE}\s*\|[^;&|]*--(?:password-stdin|with-token)")
_LOGIN = re.compile(rf"\bcurl{_OTHER_WORDS}(?:-[fiksvLNS]*[uU](?:{_GAP})?|--(?:proxy-)?user(?:{_GAP}|=)){_VALUE}")


def passwords_in(text: str) -> Iterator[str]:
    for pattern in _NAMED_VALUES:
        yield from (_unquoted(match["value"]) for match in pattern.finditer(text) if looks_secret(match["name"]))
    for keys in _KEY_LIST.findall(text):
        yield from (key for word in re.findall(_WORD, keys.removeprefix("=")) for key in _unquoted(word).split(","))
    for pattern in (*_SHORT_FLAGS, _PIPED):
        yield from (_unquoted(match["value"]) for match in pattern.finditer(text))


def logins_in(text: str) -> Iterator[str]:
    """Each `user:password` that is given to curl."""
    return (_unquoted(match["value"]) for match in _LOGIN.finditer(text))


def _unquoted(word: str) -> str:
    if word.startswith('\\"'):
        return word[2:-1].removesuffix("\\")
    return word[1:-1] if word[0] in "'\"" else word
