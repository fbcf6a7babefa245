"""A comparison of two runs, on the terminal."""

from rich.console import Console
from rich.text import Text

from loadchaos.compare.comparison import Comparison
from loadchaos.compare.findings import FindingChange
from loadchaos.data.text import counted, line, number, percent
from loadchaos.report import ship, words
from loadchaos.report.summary import Summary
from loadchaos.report.terminal import STYLES, banner, print_list, print_table


def print_comparison(console: Console, comparison: Comparison) -> None:
    console.print()
    if comparison.regressed:
        console.print(banner("REGRESSED", "red", f"{counted(len(comparison.regressions), 'thing')} got worse"))
    elif comparison.verdict == "inconclusive":
        console.print(banner("INCONCLUSIVE", "yellow", "These two runs cannot show that nothing got worse"))
    else:
        console.print(banner("NO REGRESSION", "green", "Nothing is shown to be worse"))
    for label, side in (("Old", comparison.old), ("New", comparison.new)):
        text = f"{label}: {side.verdict}; {side.profile}, {words.started(side.started)}; {side.subject}"
        console.print(Text(line(text)), soft_wrap=True)
    print_list(console, "Regressions", comparison.regressions)
    print_list(console, "What the comparison cannot show", comparison.reasons)
    print_list(console, "Warnings", comparison.warnings)
    for status in ("new", "persisting", "gone", "unconfirmed"):
        listed = [_describe(finding) for finding in comparison.findings if finding.status == status]
        print_list(console, f"{status.title()} findings", listed, most=100)
    for heading, features in (("Capabilities lost", comparison.lost), ("Capabilities gained", comparison.gained)):
        print_list(console, heading, [feature.words for feature in features])
    if comparison.prompt_tokens:
        rows = [[name, *map(number, counts)] for name, counts in comparison.prompt_tokens.items()]
        print_table(console, [["Prompt tokens", "old", "new"], *rows])
    if comparison.performance:
        print_table(console, ship.figures_table(f"In {comparison.basis}", comparison.performance))


def print_outcome(console: Console, comparison: Comparison, run: Summary, status: int) -> None:
    """The last lines of `run --baseline`, whose exit status is the run's own and not the comparison's."""
    advice = ""
    if comparison.regressed:
        why = f"{counted(len(comparison.regressions), 'regression')} against the baseline run"
    elif run.errors:
        why = f"no regression, but this run has {counted(len(run.errors), 'error')} that the baseline run has too"
        if any(change.is_in_new_run and change.status == "unconfirmed" for change in comparison.findings):
            why = f"no regression is shown, but this run has {counted(len(run.errors), 'error')}"
        advice = (
            "An error fails a run, with or without --baseline. To fail only on what got worse, use `loadchaos compare`,"
            " or mute the known errors under `findings`."
        )
    elif run.verdict == "inconclusive":
        why = "no regression is shown, but this run is inconclusive"
    elif comparison.verdict == "inconclusive":
        why = "this run has no error, though the comparison is inconclusive"
    else:
        why = "no error and no regression"
    console.print()
    console.print(banner(run.verdict.upper(), STYLES[run.verdict], f"Exit status {status}: {why}"), soft_wrap=True)
    if advice:
        console.print(Text(advice), soft_wrap=True)


def _describe(finding: FindingChange) -> str:
    rates = {"was": finding.old_rate, "now": finding.new_rate}
    details = [f"{when} {percent(r.share)} ({percent(r.low)} to {percent(r.high)})" for when, r in rates.items() if r]
    title = f"{finding.id} {finding.severity} {finding.code}: {finding.title}"
    return "; ".join(filter(None, [title, *details, finding.note]))
