"""Text that fits a regular expression or a small grammar."""

import re
import string
from random import Random


class GrammarError(ValueError):
    """A schema, pattern or grammar is broken, or is beyond the simulator."""


_ATOM = re.compile(r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)|.", re.DOTALL)
_COUNT = re.compile(r"(?:([?*+])|\{(\d+)(?:,(\d*))?\})\??")
_GROUP = re.compile(r"\((?:\?:|\?P?<\w+>)?")
_RULE = re.compile(r"^\s*([\w-]+)\s*::=", re.MULTILINE)
_TERM = re.compile(r'"((?:\\.|[^"\\])*)"|(\[(?:\\.|[^\]\\])*\]|[|()?*+]|\{[\d,]+\})|([\w-]+)|(\S)')
_ALPHABET = string.ascii_letters + string.digits + string.punctuation + " "
_MAX_CHARS = 20_000


def from_regex(pattern: str, rng: Random) -> str:
    try:
        re.compile(pattern)
        return _alternatives(pattern, 0, rng)[0]
    except (re.error, OverflowError, RecursionError) as error:
        raise GrammarError(f"invalid regex: {error}") from None


def grammar_to_regex(grammar: str) -> str:
    """Inline the rules of a GBNF grammar that has no recursion."""
    _, *parts = _RULE.split(grammar)
    rules = dict(zip(parts[::2], parts[1::2], strict=True))

    def expand(name: str, inside: tuple[str, ...]) -> str:
        if name not in rules or name in inside:
            raise GrammarError(f"rule {name!r} is undefined or recursive")
        pattern = ""
        for literal, operator, rule, stray in _TERM.findall(rules[name]):
            if stray or len(pattern) > _MAX_CHARS:
                raise GrammarError(f"cannot compile rule {name!r}")
            text = re.sub(r"\\(.)", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), literal)
            pattern += operator or f"({expand(rule, (*inside, name)) if rule else re.escape(text)})"
        return pattern

    return expand("root", ())


def _alternatives(pattern: str, at: int, rng: Random) -> tuple[str, int]:
    """Sample up to the end of the current group; also return where it ends."""
    options = [""]
    while at < len(pattern) and pattern[at] != ")":
        if pattern[at] == "|":
            options.append("")
            at += 1
            continue
        if group := _GROUP.match(pattern, at):
            text, at = _alternatives(pattern, group.end(), rng)
            choices, at = [text], at + 1
        else:
            atom = _ATOM.match(pattern, at)
            assert atom  # The pattern's last branch matches any character.
            choices, at = _characters(atom[0]), atom.end()
        times = 1
        if count := _COUNT.match(pattern, at):
            low = int(count[2] or count[1] == "+")
            high = 1 if count[1] == "?" else int(count[3] or low + 4) if count[1] or count[3] is not None else low
            times, at = rng.randint(low, min(high, low + 8)), count.end()
        if len(options[-1]) + times * max(1, len(choices[0])) > _MAX_CHARS:
            raise GrammarError("the pattern demands too much text")
        options[-1] += "".join(rng.choices(choices, k=times))
    return rng.choice(options), at


def _characters(atom: str) -> list[str]:
    if atom in ("^", "$", r"\A", r"\Z", r"\b"):
        return [""]
    if len(atom) == 1 and atom != ".":
        return [atom]
    named = "".join(chr(int(code, 16)) for code in re.findall(r"\\[ux]([0-9a-fA-F]{2,4})", atom))
    fits = re.compile(atom).fullmatch
    for alphabet in (string.ascii_letters + string.digits, _ALPHABET, atom + named + "\n\t\r"):
        if found := [character for character in alphabet if fits(character)]:
            return found
    raise GrammarError(f"unsupported regex element {atom!r}")
