"""Untrusted text made safe to show, and numbers as people read them."""

import re

from loadchaos.data.exchange import clip

# Controls but for tab and newline, line separators, direction overrides, and what XML or UTF-8 cannot carry.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
NOTHING = "–"


def plain(text: str) -> str:
    """Control characters spelled out as escapes. Brackets stay: hand the result to rich as `Text`, not as markup."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def line(text: str, limit: int = 400) -> str:
    """`plain`, on one line of bounded length."""
    return clip(plain(text[: limit + 1]).replace("\n", "\\n").replace("\t", " "), limit)


def tail(text: str, limit: int) -> str:
    return text if len(text) <= limit else "…" + text[1 - limit :]


def number(value: float | None) -> str:
    """Three significant digits, or a whole number."""
    if value is None:
        return NOTHING
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == int(value) else f"{value:.3g}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def percent(share: float) -> str:
    if share == 0 or share >= 0.0995:
        return f"{share:.0%}"
    rounded = float(f"{share * 100:.2g}")
    return f"{rounded:f}".rstrip("0").rstrip(".") + "%"


def milliseconds(ms: float | None) -> str:
    if ms is None:
        return NOTHING
    return f"{number(round(ms, 2))} ms" if ms < 999.5 else f"{number(ms / 1000)} s"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    hours, rest = divmod(minutes, 60)
    return f"{hours} h {rest} min" if rest else f"{hours} h"


def clock(seconds: float) -> str:
    """A time on the run's clock: 4:07, or 2:04:07."""
    minutes, rest = divmod(max(0, int(seconds)), 60)
    return f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def closing(how: str) -> str:
    """How a client closed its socket. FIN and RST are TCP's names."""
    return how if how == "half-close" else how.upper()


def subject(model: str, software: str, url: str) -> str:
    """What a run tested."""
    server = f"{software} at {url}" if software else url
    return f"{model} on {server}" if model else server
