"""Numbers as spreadsheets write them, with either decimal mark and with thousands set apart."""

import re
from decimal import Decimal

_SPACERS = " \xa0\u2009\u202f'’_"
"""These only ever set thousands apart."""
_USUAL_MARKS = {",": ".", ";": ","}
"""The decimal mark that goes with a separator between cells."""
_LARGEST = Decimal(10) ** 30
_ROUNDED = re.compile(r"\d[.,]\d{1,5}E\+1[1-9]")
"""A spreadsheet saves only the first six digits of a number that has twelve or more."""


def _spelling(mark: str, other: str) -> re.Pattern[str]:
    spacer = f"[{other}{_SPACERS}]"
    grouped = rf"[1-9]\d{{0,2}}(?:{spacer}\d\d)*(?:{spacer}\d{{3}})+"  # India has groups of two digits.
    return re.compile(rf"[-+]?(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d{{1,2}})?")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}
"""By their decimal mark."""


def readings(text: str) -> dict[str, Decimal]:
    """The value of the text under each decimal mark with which it is a number. `1,200` has two values."""
    text, values = text.strip().replace("\u2212", "-"), {}
    for mark, spelling in _SPELLINGS.items():
        if spelling.fullmatch(text):
            value = Decimal(re.sub(rf"[^-+\deE{mark}]", "", text).replace(mark, "."))
            if abs(value) < _LARGEST:
                values[mark] = value
    return values


def whole_number(name: str, text: str, separator: str) -> int:
    """A count is never 1.2, which settles `1,200`. `separator` is the one between the table's cells."""
    if text.isascii() and text.isdigit():
        return int(text)
    values = _some_readings(name, text)
    whole = {mark: value for mark, value in values.items() if value == int(value)}
    if not whole:
        raise ValueError(f"{name} must be a whole number, and is {text.strip()}")
    # Programs pad a number as 12.000, and none that parts its cells by commas writes 12,000 for it.
    is_thousands = separator == "," and "," in text
    return int(_only_value(name, text, whole, "." if is_thousands else ""))


def small_number(name: str, text: str) -> float:
    """For a setting such as the temperature, which never reaches a thousand."""
    value = min(_some_readings(name, text).values(), key=abs)
    return int(value) if value == int(value) else float(value)


def any_number(name: str, text: str, separator: str) -> float:
    """A point is a decimal mark wherever it can be. For a comma, the separator between the cells tells."""
    values = _some_readings(name, text)
    mark = _USUAL_MARKS.get(separator, "") if "," in text else "."
    return float(_only_value(name, text, values, mark))


def _some_readings(name: str, text: str) -> dict[str, Decimal]:
    values = readings(text)
    if not values:
        raise ValueError(f"{name} must be a number")
    if _ROUNDED.fullmatch(text.strip()):
        raise ValueError(f"{name} is {text.strip()}, which a spreadsheet has rounded; format the column as a number")
    return values


def _only_value(name: str, text: str, values: dict[str, Decimal], known_mark: str) -> Decimal:
    if known_mark in values:
        return values[known_mark]
    smallest, largest = min(values.values()), max(values.values())
    if smallest != largest:
        choices = f"{smallest.normalize():f} or {largest.normalize():f}"
        raise ValueError(f"{name} is {text.strip()}, which may mean {choices}; write one of those")
    return smallest
