"""Progress while a run goes on: a live display on a terminal, and plain lines anywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf

from rich.console import Console
from rich.live import Live
from rich.text import Text

from loadchaos.data.finding import worst_first
from loadchaos.data.histogram import percentile_ms
from loadchaos.data.progress import Progress
from loadchaos.data.text import clock, line, milliseconds, number, percent, plain
from loadchaos.report.terminal import finding_title

_LINE_EVERY_S = 10.0
_PHASE_EVERY_S = 1.0
_BAR_WIDTH = 24
_LISTED_FINDINGS = 6
# A closed terminal or pipe must not end the run. On a broken pipe, rich raises SystemExit.
_OUTPUT_GONE = (OSError, SystemExit)


@contextmanager
def display(console: Console, *, quiet: bool = False) -> Iterator[Callable[[Progress], None]]:
    """Yields the function to call with each new state. With `quiet`, only messages are printed."""
    animated = console.is_terminal and not console.is_dumb_terminal and not quiet
    # No refresh thread and no redirected streams: drawing happens only when the caller asks.
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
    lines = _Lines()

    def show(progress: Progress) -> None:
        with suppress(*_OUTPUT_GONE):
            for message in progress.messages:
                console.print(Text(plain(message)), soft_wrap=True)
            if animated:
                live.update(_dashboard(progress), refresh=True)
            elif not quiet:
                for text in lines.due(progress):
                    console.print(text, soft_wrap=True)

    if animated:
        live.start()
    try:
        yield show
    finally:
        with suppress(*_OUTPUT_GONE):
            live.stop()


class _Lines:
    """Decides which lines a log gets, by the run's own clock."""

    def __init__(self) -> None:
        self._phase, self._at = "", -inf
        self._told: set[tuple[str, str]] = set()

    def due(self, progress: Progress) -> Iterator[Text]:
        stamp = f"[{clock(progress.elapsed)}] "
        if progress.elapsed - self._at >= (_LINE_EVERY_S if progress.phase == self._phase else _PHASE_EVERY_S):
            self._phase, self._at = progress.phase, progress.elapsed
            parts = [line(progress.phase), _remaining(progress), _requests(progress), *_speed(progress)]
            yield Text(stamp + "; ".join(filter(None, parts)))
        for finding in progress.findings:
            if (key := (finding.id, finding.severity)) not in self._told:
                self._told.add(key)
                yield Text(stamp) + finding_title(finding.id, finding.severity, finding.code, finding.title)


def _dashboard(progress: Progress) -> Text:
    top = Text.assemble((f"{clock(progress.elapsed):10}", "dim"), (line(progress.phase), "bold"))
    rows = [top]
    if progress.share is not None:
        done = round(_BAR_WIDTH * min(max(progress.share, 0), 1))
        bar = Text.assemble(("━" * done, "cyan"), ("─" * (_BAR_WIDTH - done), "dim"))
        rows.append(Text.assemble(("Load      ", "dim"), bar, " ", _remaining(progress)))
    speed, latency = _speed(progress)
    facts = {"Requests": _requests(progress), "Output": speed, "Latency": latency, "Server": _gauges(progress)}
    rows += [Text.assemble((f"{label:10}", "dim"), text) for label, text in facts.items() if text]
    findings = worst_first(progress.findings)
    for finding in findings[:_LISTED_FINDINGS]:
        times = f" ({finding.count:,} times)" if finding.count > 1 else ""
        rows.append(finding_title(finding.id, finding.severity, finding.code, finding.title + times))
    if len(findings) > _LISTED_FINDINGS:
        rows.append(Text(f"and {len(findings) - _LISTED_FINDINGS} more", "dim"))
    return Text("\n", no_wrap=True, overflow="ellipsis").join(rows)


def _remaining(progress: Progress) -> str:
    done = [] if progress.share is None else [f"{progress.share:.0%} done"]
    return ", ".join(done + ([] if progress.left is None else [f"{clock(progress.left)} left"]))


def _requests(progress: Progress) -> str:
    total = progress.total
    if not total.sent and not progress.in_flight:
        return ""
    rare = {"cancelled": total.cancelled, "refused as overloaded": total.shed, "failed": total.failed}
    counts = {"in flight": progress.in_flight, "completed": total.completed} | {k: n for k, n in rare.items() if n}
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _speed(progress: Progress) -> tuple[str, str]:
    recent = progress.recent
    if progress.recent_s <= 0 or not (recent.tokens or recent.sent or progress.in_flight):
        return "", ""
    parts = []
    for name, histogram in (("first token", recent.ttft), ("gap", recent.itl)):
        if histogram:
            p50, p99 = (milliseconds(percentile_ms(histogram, rank)) for rank in (50, 99))
            parts.append(f"{name} {p50} (p99 {p99})")
    return f"{number(max(recent.tokens, 0) / progress.recent_s)} tokens/s", ", ".join(parts)


def _gauges(progress: Progress) -> str:
    gauges = progress.gauges
    parts = [
        "" if gauges.running is None else f"{number(gauges.running)} running",
        "" if gauges.waiting is None else f"{number(gauges.waiting)} waiting",
        "" if gauges.kv is None else f"KV cache {percent(gauges.kv)}",
        "" if gauges.memory is None else f"memory {number(gauges.memory / 2**20)} MiB",
    ]
    return ", ".join(filter(None, parts))
