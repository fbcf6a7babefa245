"""The ways to write one value. Each reader raises ValueError with the fix, and without the value."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any

from loadchaos.profile.mistakes import suggest

_DECIMAL = r"(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
_NUMBER = re.compile(rf"[-+]?{_DECIMAL}")
_DURATION_PART = re.compile(rf"({_DECIMAL})\s*([a-z]+)\s*")
_SECONDS_IN = {
    name: Decimal(seconds)
    for names, seconds in {
        "ms msec millisecond milliseconds": "0.001",
        "s sec secs second seconds": "1",
        "m min mins minute minutes": "60",
        "h hr hrs hour hours": "3600",
        "d day days": "86400",
    }.items()
    for name in names.split()
}
_BYTES_IN = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_JSON_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,999})")
_JSON_FLOAT = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)


def _decimal(text: str, fix: str) -> Decimal:
    if re.fullmatch(r"[-+]?[0-9.]+,[0-9,.]+", text):
        raise ValueError("a comma in a number is ambiguous; write 1000 or 0.5")
    if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise ValueError(fix)
    return Decimal(text)


def read_number(text: str) -> float:
    return float(_decimal(text, "write a number, such as 20 or 0.5"))


def read_integer(text: str) -> int:
    fix = "write a whole number, such as 32"
    number = _decimal(text, fix)
    if number != number.to_integral_value():
        raise ValueError(fix)
    if abs(number) >= 2**63:
        raise ValueError("too large; write at most 18 digits")
    return int(number)


def read_boolean(text: str) -> bool:
    truth = (TRUTHS | {"1": True, "0": False}).get(text.lower())
    if truth is None:
        raise ValueError("write true or false")
    return truth


def read_share(text: str) -> float:
    fix = "write a share from 0 to 1, such as 0.3 or 30%"
    percent = text.endswith("%")
    share = _decimal(text.removesuffix("%").rstrip(), fix) / (100 if percent else 1)
    if not percent and 1 < share <= 100:
        raise ValueError(f"a share is at most 1; did you mean {share}% or {float(share / 100):g}?")
    if not 0 <= share <= 1:
        raise ValueError(fix)
    return float(share)


def read_duration(text: str) -> float:
    """In seconds, which is also the unit of a bare number."""
    fix = "write a duration, such as 500ms, 90s, 2 min or 1h30m"
    if _NUMBER.fullmatch(text):
        return float(_decimal(text, fix))
    parts = _DURATION_PART.findall(text.lower())
    total = sum(Decimal(number) * _SECONDS_IN.get(unit, Decimal("NaN")) for number, unit in parts)
    if not parts or _DURATION_PART.sub("", text.lower()) or not math.isfinite(total):
        raise ValueError(fix)
    return float(total)


def read_size(text: str) -> int:
    """In bytes, which is also the unit of a bare number."""
    fix = "write a size, such as 100MB, 1.5GB, 512KiB or 0"
    number = text.lower().rstrip("kmgtib")
    unit = text.lower().removeprefix(number)
    if unit not in _BYTES_IN:
        raise ValueError(fix)
    return read_integer(str(int(_decimal(number.rstrip(), fix) * _BYTES_IN[unit])))


READERS: dict[str, Callable[[str], Any]] = {
    "int": read_integer,
    "float": read_number,
    "bool": read_boolean,
    "duration": read_duration,
    "size": read_size,
    "share": read_share,
    "share-or-boolean": lambda text: float(read_boolean(text)) if text.lower() in TRUTHS else read_share(text),
}


def write_duration(seconds: float) -> str:
    """The shortest usual spelling that reads back exactly."""
    exact = Decimal(repr(float(seconds)))
    if 0 < exact < 1:
        return f"{(exact * 1000).normalize():f}ms"
    if exact < 60 or exact % 1 or (exact % 60 and exact < 180) or exact > 10**9:
        return f"{exact.normalize():f}s"
    whole = int(exact)
    parts = {"h": whole // 3600, "m": whole // 60 % 60, "s": whole % 60}
    return "".join(f"{count}{unit}" for unit, count in parts.items() if count)


def read_choice(text: str, choices: Collection[str]) -> str:
    def fold(word: str) -> str:
        return re.sub(r"[-_\s.]", "", unicodedata.normalize("NFKC", word).lower())

    for choice in choices:
        if fold(choice) == fold(text):
            return choice
    raise ValueError(suggest(text, choices))


def read_unquoted(text: str) -> Any:
    """What a word without quotes means in a body: one of JSON's types, so never a date, and `no` stays text."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return TRUTHS[text.lower()]
    if _JSON_INTEGER.fullmatch(text):
        return int(text)
    if _NOT_FINITE.fullmatch(text) or (_JSON_FLOAT.fullmatch(text) and not math.isfinite(float(text))):
        raise ValueError("JSON has no infinity or NaN; write a finite number, or quote it")
    return float(text) if _JSON_FLOAT.fullmatch(text) else text
