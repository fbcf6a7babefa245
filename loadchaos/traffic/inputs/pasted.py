"""What a terminal, a browser or a word processor adds to a command, and how to get the command back."""

import re
import shlex
import unicodedata
from collections.abc import Iterator

CURLY_QUOTES = "“”„‟‘’‚‛«»"
CURLY_ADVICE = "it has curly quotes, as a word processor makes them; replace them with straight ones"
DASHES = "–—−‐‑‒"

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CARET_QUOTED = re.compile(r'(?<=\s)(?:\^"|"(?=\^\{))((?:\^\\\^?[\\"]|\^[^"]|[^^"])*?)\^?"(?!\S)')
"""A word of a browser's "Copy as cURL (cmd)": in quotes, with a ^ before each sign."""
_DOUBLE_QUOTED = re.compile(r'(?<=\s)"(\{\s*""(?:""|[^"])*)"(?!\S)')
"""JSON in quotes, with each of its own quotes doubled, which is cmd's other way."""
_NEXT_LINE_PROMPT = r"(?:(?:(?:for|while|if|then|else|[db]?quote|heredoc|pipe|cmdsubst|function) ?)*>>?|More\?|∙) "
"""Those of bash, zsh, PowerShell, cmd and starship."""
_CONTINUED = re.compile(rf"(?:(?<=\s)[\\`]|\^)[ \t]*\n((?:[ \t]*\n)*)(?:{_NEXT_LINE_PROMPT})?")
"""A pasted continuation often has spaces or blank lines after it. ^ and ` are those of cmd and PowerShell."""
_LONGEST_PROMPT = 200
_GAP = re.compile(r"\s+|[$>!❯](?=\w)")
_SIGN = re.compile(r"(?:[$#>λ›»❯]|(?<!\d)%)\s*$")
_OPTION_OR_OPERATOR = re.compile(r"[;|&#<{]|\s-|\$$")
"""A `$` with no space after it names a variable."""


def as_for_bash(text: str) -> str:
    """Every line keeps its number."""
    text = _COLOUR.sub("", text).replace("\xa0", " ")
    text = _CARET_QUOTED.sub(_without_carets, text)
    text = _DOUBLE_QUOTED.sub(lambda found: shlex.quote(found[1].replace('""', '"')), text)
    return _CONTINUED.sub(lambda found: "\\\n" * (1 + found[1].count("\n")), text)


def _without_carets(word: re.Match[str]) -> str:
    text = re.sub(r"\^(.)", r"\1", word[1], flags=re.DOTALL)
    return shlex.quote(re.sub(r'\\([\\"])', r"\1", text))


def next_line(line: str) -> str:
    """A further line of a command, without the prompt that the shell gave it."""
    return re.sub(f"^{_NEXT_LINE_PROMPT}", "", line)


def splits(line: str) -> Iterator[tuple[str, str]]:
    """Each way to part a line into what may be a prompt, and the rest. No prompt holds a quote."""
    for gap in _GAP.finditer(line, 0, _LONGEST_PROMPT):
        prompt = line[: gap.end()]
        if re.search(f"['\"`{CURLY_QUOTES}]", prompt):
            return
        if prompt.strip():
            yield prompt, line[gap.end() :]


def is_surely_a_prompt(text: str) -> bool:
    """Prompts end with a sign such as `$`, or hold a symbol such as an arrow. `#` and `>` also start other lines."""
    if text.lstrip().startswith(("#", ">")):
        return False
    return _ends_with_a_sign(text) or any(map(_is_symbol, text))


def is_no_start_of_a_command(text: str) -> bool:
    """The prompt `env=prod $` starts like one. But in a command, only an option or an operator leads to such a sign."""
    return _ends_with_a_sign(text) and not _OPTION_OR_OPERATOR.search(text)


def _ends_with_a_sign(text: str) -> bool:
    return bool(_SIGN.search(text)) or any(map(_is_symbol, text.rstrip()[-1:]))


def _is_symbol(char: str) -> bool:
    return not char.isascii() and unicodedata.category(char) in ("So", "Sm", "Co")


def starts_with_a_curly_quote(word: str) -> bool:
    """The shell takes one for a letter, so it would cut a header or a body at its first space."""
    return re.match(rf"(?:-\w|--[\w-]+=)?[{CURLY_QUOTES}]", word) is not None


def with_plain_dashes(word: str) -> str:
    """A word processor turns the `-` or `--` of an option into a dash, so only the name tells which it was."""
    name = word.lstrip("-" + DASHES)
    if not name[:1].isalpha() or word[: -len(name)].isascii():
        return word
    is_long = re.fullmatch(r"[a-z][a-z\d.-]{2,}(=.*)?", name)
    return f"--{name}" if is_long else f"-{name}"
