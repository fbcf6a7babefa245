"""The answer to "can we ship this upgrade?", in the words that every report shares."""

from loadchaos.data.text import NOTHING, counted
from loadchaos.data.upgrade import Change
from loadchaos.report.summary import Summary

_ANSWERS = {
    "pass": "Ship it: nothing is shown to be worse than on the old server.",
    "fail": "Do not ship it: the new server has a regression.",
    "inconclusive": "There is too little evidence to ship it.",
}
_ORDER = ("new", "unconfirmed", "shared", "gone")


def answer(summary: Summary) -> str:
    if (upgrade := summary.against) is None:
        return ""
    old = " at ".join(filter(None, [upgrade.old_server, upgrade.old_url]))
    return f"{_ANSWERS[summary.verdict]} Both got the same {counted(upgrade.pairs, 'round')}; the old one is {old}."


def findings_table(summary: Summary) -> list[list[str]]:
    listed = summary.against.findings if summary.against else []
    rows = [
        [f"{each.new_id or 'old ' + each.old_id} {each.severity} {each.code}: {each.title}", each.word]
        + [f"{count:,}" for count in (each.old_count, each.new_count)]
        for each in sorted(listed, key=lambda each: (each.severity != "error", _ORDER.index(each.status)))
    ]
    return [["Finding", "status", "old", "new"], *rows] if rows else []


def figures_table(heading: str, figures: list[Change], *, worse: str = "worse") -> list[list[str]]:
    rows = []
    for figure in figures:
        judgement = worse if figure.judgement == "worse" else figure.judgement
        rows.append([figure.label, figure.shown(figure.old), figure.shown(figure.new), _interval(figure), judgement])
    return [[heading, "old", "new", "change (95%)", ""], *rows] if rows else []


def tables(summary: Summary) -> list[list[list[str]]]:
    figures = figures_table("Figure", summary.against.figures if summary.against else [], worse="regression")
    return [table for table in (findings_table(summary), figures) if table]


def _interval(change: Change) -> str:
    if change.interval is None:
        return NOTHING
    low, high = change.interval
    if change.unit == "share":
        return f"{low * 100:+.1f} to {high * 100:+.1f} pt"
    return f"{low / change.old:+.0%} to {high / change.old:+.0%}" if change.old else f"{low:+.3g} to {high:+.3g}"
