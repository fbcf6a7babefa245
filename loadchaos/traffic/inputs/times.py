"""The time of an entry in a requests file. A number does not name its unit, so its column and its size must tell."""

import math
import re
from datetime import UTC, datetime

from loadchaos.data.units import Json

TIMES = ("timestamp", "timestamp_ms", "startTime", "start_time", "arrival_time", "time", "created_at")
_UNIX_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3))
"""A Unix time above the first number has the second as its ticks in a second: nano-, micro- and milliseconds."""
_LEAST_UNIX_S = 1e9
_SERIAL_DAYS = (40_000, 60_000)
"""A spreadsheet stores a date as the days since 1900. These are the years 2009 to 2064."""
_UNIX_EPOCH_DAY, _DAY_S = 25_569, 86_400
_ROUNDING_S = 0.005
"""A date that was saved with eight or more decimals is this close to its second."""


def time_of(record: Json) -> float | None:
    """In seconds, from any origin. Raises ValueError."""
    name = next((name for name in TIMES if record.get(name) not in (None, "")), None)
    if name is None:
        return None
    try:
        number = float(record[name])
    except (ValueError, TypeError):
        try:
            moment = datetime.fromisoformat(re.sub(r"(\.\d{6})\d+", r"\1", str(record[name]).strip()))
        except ValueError:
            raise ValueError(f"{name} must be a number, or a time such as 2026-03-01T12:00:00") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not math.isfinite(number):
        raise ValueError(f"{name} must be a finite number")
    for least, ticks in _UNIX_UNITS:
        if number > least:
            return number / ticks
    # Mooncake's traces count milliseconds from their start.
    is_mooncake = name == "timestamp" and "input_length" in record and number < _LEAST_UNIX_S
    return number / 1000 if is_mooncake or name.endswith("_ms") else number


def may_be_serial_dates(first: float, last: float) -> bool:
    """Whether a column's first and last numbers could be a spreadsheet's dates, each with a time of day."""
    earliest, latest = _SERIAL_DAYS
    is_in_range = earliest <= first < latest and earliest <= last < latest
    return is_in_range and not (first.is_integer() and last.is_integer())


def are_serial_dates(first: float, last: float) -> bool:
    """Such numbers could also be the seconds of a machine's uptime, so one of two more signs is needed.

    Either the whole file would last under a second, or their many decimals come to whole seconds of a day.
    """
    if not may_be_serial_dates(first, last):
        return False
    has_many_decimals = round(first, 6) != first or round(last, 6) != last
    are_whole_seconds = all(abs(math.remainder(days * _DAY_S, 1)) < _ROUNDING_S for days in (first, last))
    return abs(last - first) < 1 or (has_many_decimals and are_whole_seconds)


def unix_time(serial_date: float) -> float:
    return (serial_date - _UNIX_EPOCH_DAY) * _DAY_S
