"""summary.md, sized for a CI job summary."""

import re
from pathlib import Path
from textwrap import indent

from loadchaos.data.text import line, plain, tail
from loadchaos.report import coverage, words, wrong_reply
from loadchaos.report.summary import Summary

_IN_FULL = 20
_MOST_DOINGS = 50
_LOG_CHARACTERS = 2000
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# Markup, maths, mentions, emoji codes, what would become a link, and what would start a list or a rule.
_SPECIAL = re.compile(r"[&<>\\`*\[\]|~#$@]|\b_+|_+\b|:(?=//|[a-z_+-]+:)|(?<=www)\.|^[-+=]|^\d+[.)](?= |$)", re.I)


def escape(text: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        return _ENTITIES.get(match[0]) or re.sub(r"\D", r"\\\g<0>", match[0])

    return _SPECIAL.sub(escaped, line(text, 1000).strip())


def render(summary: Summary, folder: Path) -> str:
    blocks = [
        f"# loadchaos: {summary.verdict.upper()}",
        f"**{words.headline(summary)}.** {coverage.basis(summary)}",
        escape(f"Against {words.subject(summary)}; profile {summary.profile}, seed {summary.seed}."),
        _bullets([*words.notices(summary), *(f"{name}: {note}" for name, note in summary.server.notes.items())]),
    ]
    for finding in summary.findings[:_IN_FULL]:
        blocks += [
            f"## {escape(finding.id)} {finding.severity} `{finding.code}`: {escape(finding.title)}",
            _facts(words.finding_facts(finding)),
            fenced(wrong_reply.table(finding.wrong_reply), "text"),
            fenced(tail(finding.log, _LOG_CHARACTERS), "text"),
            fenced("\n".join(command for _, command in words.commands(summary, finding, folder)), "sh"),
        ]
    blocks += _section(
        "More findings", [f"{f.id} {f.severity} {f.code}: {f.title}" for f in summary.findings[_IN_FULL:]]
    )
    blocks += ["## Load", _facts(words.load_facts(summary)), *map(_table, words.tables(summary))]
    doings = words.doings(summary)
    if len(doings) > _MOST_DOINGS:
        doings[_MOST_DOINGS:] = [f"and {len(doings) - _MOST_DOINGS:,} more"]
    blocks += _section("What loadchaos did", doings)
    blocks += _section("Read the figures with care", words.cautions(summary))
    blocks += _section("Taken over from the original run", summary.not_judged_again)
    if verified := coverage.verified(summary):
        blocks += ["## Replies computed a second time", _facts(verified)]
    blocks += _coverage(coverage.checks(summary))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _coverage(checks: coverage.Checks) -> list[str]:
    gaps = [
        f"- **{escape(why)}**\n{indent(_bullets(names), '  ')}" if why else _bullets(names)
        for why, names in checks.untested.items()
    ]
    blocks = [f"## Not tested ({checks.untested_count}), by reason", "\n".join(gaps)] if gaps else []
    if checks.tested:
        blocks += [f"## Tested ({len(checks.tested)})", coverage.TESTED_NOTE, _bullets(checks.tested_sentences)]
    return blocks


def _section(heading: str, items: list[str]) -> list[str]:
    return [f"## {heading}", _bullets(items)] if items else []


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {escape(item)}" for item in items)


def _facts(facts: words.Facts) -> str:
    return "\n".join(f"- **{label}:** {escape(text)}" for label, text in facts)


def _table(rows: words.Table) -> str:
    lines = ["| " + " | ".join(map(escape, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" + "|--:" * (len(rows[0]) - 1) + "|", *lines[1:]])


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{plain(text).rstrip()}\n{fence}" if text.strip() else ""
