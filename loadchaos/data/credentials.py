"""Where a credential stands: under which names, and where in a URL or a shell command.

These are patterns and not a shell's parser, so that a command quoted inside another is searched too.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote, unquote_plus

URL = re.compile(r"\b[a-z][a-z0-9+]{1,24}://[^\s'\"]+", re.IGNORECASE)

_SECRET_WORD = re.compile(r"secret|passw(or)?d|passphrase|credential|authorization|cookie|signature|connection_?string")
_SECRET_END = re.compile(r"(^|_|api|access|auth)(key|token)(_?\d+)?$|api_?keys$|(^|_)(auth|sig|pass|pwd|jwt|bearer)$")
_HARMLESS = re.compile(
    r"_(file|path|dir|env|name|header|stdin)$|(^|_)(bos|eos|pad|unk|stop|start|end|first|per|max|cache|idempotency"
    r"|routing|public|ssl|tls|type|sort|partition|image|video|audio|mask|sep|cls|think|special)_(key|token)$"
)
_SCHEME = re.compile(r"^(bearer|basic|token|api-?key)\s+", re.IGNORECASE)
_USERINFO = re.compile(r"(?:://|^)(?P<value>[^\s/?#'\"]+)@")
_URL_PASSWORD = re.compile(r"""://[^\s:/@\['"]*:(?!(?:\d+|\$[^/@]+)[/?#,'])(?P<value>(?:(?!://)[^\s"@])+)@""")
"""People do not escape the `/`, `#` or `'` in a password. A port, or a variable for one, is no password's start."""
_DSN_PASSWORD = re.compile(
    r"""(?<![^\s='"])[\w.-]+:(?P<value>[^\s/@'"]+)@(?:(?:tcp|unix)\(|(?!sha\d+:)[\w.-]+(?::\d+\b|/))"""
)
"""A login with no scheme, such as `app:X@tcp(db:3306)/app`. An image's `name:tag@sha256:…` is none."""
_ODBC_PASSWORD = re.compile(r"""(?<=\S;)PWD=(?P<value>[^\s;'"]+)""")
_BEARER = re.compile(r"\b[Bb]earer +(?![a-z]{1,11}\b(?!-))(?P<value>[^\s'\"\\,;]+)")
"""A key after its scheme, under any header's name. In "a bearer token", the next word is none."""

_GAP = r"(?:[ \t]|\\\n)+"
_WORD = r"""(?:\\?"[^"]*"|'[^']*'|(?:\\[^\n"]|[^\s'"\\;&|<>()])+)"""
_OTHER_WORDS = rf"""(?:{_GAP}(?:"[^"]*"|'[^']*'|[^\s;&|'"])++)*?{_GAP}"""
"""Any further words of the same command."""
_VALUE = rf"(?P<value>{_WORD})"

_NAMED_VALUES = [
    re.compile(rf"(?<![\w-])--?(?P<name>[A-Za-z][\w-]*)(?=(?:\s|\\\n)+(?!-){_VALUE})"),
    re.compile(rf"(?<![\w-])(?<!\$\{{)(?P<name>[\w-]+)=(?={_VALUE})"),
    re.compile(r"\$\{(?P<name>\w+):?[-=](?P<value>[^{}\s]+)\}"),
    re.compile(rf"""(?<![\w-])(?<!\$\{{)(?P<name>[\w-]+)\\?["']?: *(?=(?i:bearer +|basic +|token +)?{_VALUE})"""),
]
"""`--api-key X`, `HF_TOKEN=X`, `${HF_TOKEN:-X}` and `Authorization: Bearer X`."""
_KEY_LIST = re.compile(rf"--api[-_]?keys?(?P<value>={_WORD}|(?:{_GAP}(?!-|\d[<>]){_WORD})+)")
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


@lru_cache(maxsize=4096)
def looks_secret(name: str) -> bool:
    """Whether the name of a header, variable, flag, query parameter or field suggests that its value is a secret."""
    if name == "PWD":
        return False  # It is the shell's working directory.
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return not _HARMLESS.search(words) and bool(_SECRET_WORD.search(words) or _SECRET_END.search(words))


def without_scheme(value: str) -> str:
    """The key in `Bearer KEY`. Hiding it hides both forms."""
    return _SCHEME.sub("", value.strip())


def credential_spans(text: str) -> list[tuple[int, int]]:
    """The start and the end of each word that a flag, a header, an assignment or a URL takes as a credential."""
    logins = [match for pattern in (_LOGIN, _USERINFO) for match in pattern.finditer(text)]
    others = [match for pattern in (_KEY_LIST, _URL_PASSWORD, _DSN_PASSWORD) for match in pattern.finditer(text)]
    spans = [match.span("value") for match in (*_passwords(text), *others)]
    # The user's name is not a secret, unless it stands alone.
    return spans + [(match.start("value") + match["value"].find(":") + 1, match.end("value")) for match in logins]


def secrets_in_text(text: str) -> Iterator[str]:
    """The credentials in a command, a variable's value or a setting. They may still hold the shell's variables."""
    for url in URL.findall(text):
        yield from secrets_in_url(url)
    for pattern in _URL_PASSWORD, _DSN_PASSWORD:
        for password in pattern.findall(text):
            yield from (password, unquote(password))
    for match in _passwords(text):
        yield without_scheme(_unquoted(match["value"]))
    for keys in _KEY_LIST.findall(text):
        for word in re.findall(_WORD, keys.removeprefix("=")):
            yield from _unquoted(word).split(",")
    for match in _LOGIN.finditer(text):
        yield from _secrets_in_login(_unquoted(match["value"]))


def secrets_in_url(url: str) -> Iterator[str]:
    """A URL's credentials, in each form in which they are sent, and the values of its secret parameters."""
    address, _, query = url.partition("?")
    login = re.split("[/#]", address.split("://", 1)[-1])[0].rpartition("@")[0]
    user, _, password = login.partition(":")
    # Over HTTP a token may stand in the user's place. Elsewhere, as in ssh://git@host, that is only a name.
    if password or (user and re.match(r"(?i)(\w+\+)?https?://|(?!.*://)", address)):
        yield from (password or user, unquote(password or user))
        yield _basic(unquote(f"{user}:{password}"))
    for name, value in re.findall(r"(?:^|&)([^=&]+)=([^&#]*)", query):
        if looks_secret(name) or name == "code":
            yield from (value, unquote_plus(value))


def secrets_in_header(value: str) -> Iterator[str]:
    """The value of a header or a field that is named like a secret, and the password inside a Basic one."""
    key = without_scheme(value)
    yield key
    if value.strip().lower().startswith("basic "):
        with suppress(ValueError):
            yield b64decode(key, validate=True).decode().partition(":")[2]


def _passwords(text: str) -> Iterator[re.Match[str]]:
    for pattern in _NAMED_VALUES:
        yield from (match for match in pattern.finditer(text) if looks_secret(match["name"]))
    for pattern in (*_SHORT_FLAGS, _PIPED, _BEARER, _ODBC_PASSWORD):
        yield from pattern.finditer(text)


def _secrets_in_login(login: str) -> list[str]:
    """`user:password`, and the form in which Basic authentication sends it."""
    _, colon, password = login.partition(":")
    return [password, _basic(login)] if colon else []


def _basic(login: str) -> str:
    return b64encode(login.encode(errors="replace")).decode()


def _unquoted(word: str) -> str:
    if word.startswith('\\"'):
        return word[2:-1].removesuffix("\\")
    return word[1:-1] if word[0] in "'\"" else word
