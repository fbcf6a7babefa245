"""How much a pass would rest on: which traffic was really sent and checked, and whether that is enough."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from loadchaos.checks.load.reached import WHY_UNSEEN, Reached
from loadchaos.checks.reply.envelope import NO_CREDIT
from loadchaos.data import events
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event
from loadchaos.data.exchange import KEY_STATUSES, STAGE_WORDS, Row
from loadchaos.data.op import Op
from loadchaos.judge.check import Measurements, Said, ServerCheck, Standing, covered
from loadchaos.judge.view import View
from loadchaos.traffic.ingredients import took_effect
from loadchaos.traffic.models import without_unproven_adapters

_ENOUGH_REPLIES, _ENOUGH_SHARE = 20, 0.5
"""A pass needs this many checked replies or, in a small run, this share of the valid requests that nobody cancelled."""
_MOST_FAILED = 0.1
"""Past this share of failed requests the load did not get through, even if no single failure is the server's fault."""
_ENOUGH_FOR_A_WORKLOAD = 5
"""A workload that had this many chances and no checked reply is not merely unlucky."""
_USES_IN_A_FULL_HUNT = 10
"""So many uses of an ingredient show a fault that hits one request in four, 19 times out of 20."""


@dataclass(slots=True)
class _Counts:
    uncancelled: int = 0
    """Of the valid requests."""
    completed: int = 0
    judged: int = 0

    @property
    def why_unjudged(self) -> str:
        if not self.uncancelled:
            return "every request of it was cancelled, or invalid on purpose; send more, or lower chaos.cancel"
        return "all ended too soon; raise its max_tokens" if self.completed else "all were refused or failed"


class Earned(ServerCheck):
    reads = (events.Ended, events.Planned, events.Scraped, events.RoundEnded)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._reached = Reached(view)
        self._all = _Counts()
        self._workloads: defaultdict[str, _Counts] = defaultdict(_Counts)
        """Outside a hunt's rounds, whose workloads are its ingredients."""
        self._valid = self._failed = 0
        self._statuses: Counter[int] = Counter()
        self._left: Counter[str] = Counter()
        self._uses: Counter[str] = Counter()
        self._omitted: dict[str, str] = {}
        self._hunted: list[str] = []
        self._fitted: list[str] | None = None
        self._load_began = 0.0

    def take(self, event: Event) -> Iterable[Said]:
        self._reached.take(event)
        match event:
            case events.Ended() if not event.row.probe:
                self._count(self.view.traffic.ended[-1].op, event.row)
            case events.Planned():
                self._omitted |= dict(line.partition(": ")[::2] for line in event.omitted)
                self._hunted, self._load_began = event.ingredients or self._hunted, self._load_began or event.at
                self._fitted = self._fitted if event.workloads is None else event.workloads
        return ()

    def _count(self, op: Op, row: Row) -> None:
        self._statuses[row.status] += op.expect.status != row.status  # A refusal that `expect` asks for is no doubt.
        if op.tags and self.view.round.began.kind != "gateway":
            self._uses.update(without_unproven_adapters(set(took_effect(op, row)), op, self.view.baseline))
        if row.left:
            self._left[row.left] += 1
        # A refusal that the user's `expect` asks for is a checked reply. One that our own ingredient asked for is not.
        is_valid = row.judged or not (op.expect.invalid or (op.expect.may_refuse and row.outcome == "completed"))
        if row.outcome in ("failed", "shed") and self.view.windows.allowing_failure(row):
            is_valid = False  # Its loss was our doing, like a cancel's.
        self._valid += is_valid
        self._failed += is_valid and row.outcome == "failed"
        in_hunt = self.view.round.began.kind in ("hunt", "gateway", "recheck")
        for counts in (self._all,) if in_hunt else (self._all, self._workloads[row.workload]):
            counts.uncancelled += is_valid and row.outcome != "cancelled"
            counts.completed += is_valid and row.outcome == "completed"
            counts.judged += row.judged

    def coverage(self) -> Iterator[Coverage]:
        profile = self.view.profile
        workloads = profile.workloads if profile.mode != "hunt" else []
        steps = [step.workload or script.name for script in profile.scripts for step in script.requests]
        for name in sorted({*(each.name for each in workloads), *steps, *self._workloads}):
            why = "none of its requests was sent; run for longer, or raise its weight"
            if name in self._workloads:
                why = self._workloads[name].why_unjudged
            elif self._fitted is not None and name not in self._fitted:
                why = "the server does not take what it sends"
            judged = self._workloads[name].judged if name in self._workloads else 0
            yield covered(Check(f"Replies of the workload {name}", "server-error", why), judged)
        for stage, words in () if profile.upstream.port else STAGE_WORDS.items():
            why = "no client left at that point" if profile.chaos.cancel else "the profile has chaos.cancel: 0"
            yield covered(Check(f"The server survives clients that leave {words}", "crash", why), self._left[stage])
        asked = (name for each in workloads for name, share in each.ingredients.items() if share)
        for name in dict.fromkeys([*self._hunted, *asked, *self._omitted]):
            why = self._omitted.get(name, "no request with it got far enough for it to act; it needs a longer run")
            uses = self._uses[name]
            if uses and name in WHY_UNSEEN:
                uses, why = self._reached.counts[name], WHY_UNSEEN[name]
            yield covered(Check(f"Requests with {name}", "server-error", why), uses)

    def measure(self, into: Measurements) -> None:
        into.unreached = self._reached.unseen

    def caveats(self) -> Iterator[str]:
        uses = [min(self._uses[name], _USES_IN_A_FULL_HUNT) for name in self._hunted]
        done, wanted = sum(uses), _USES_IN_A_FULL_HUNT * len(uses)
        if 0 < done < 0.75 * wanted:
            tried, minutes = sum(count > 0 for count in uses), (self.view.now - self._load_began) / 60
            yield (
                f"This hunt checked only {self._all.judged:,} replies, and tried {tried} of its {len(self._hunted)} "
                f"ways to vary a request. To try each {_USES_IN_A_FULL_HUNT} times would take this server "
                f"{max(1, minutes * wanted / done):.0f} min or more."
            )

    def doubts(self, standing: Standing) -> Iterator[str]:
        view, counts = self.view, self._all
        if refused := sum(self._statuses[status] for status in KEY_STATUSES):
            yield f"{refused:,} requests were refused for their key (401 or 403)"
        if refused := self._statuses[NO_CREDIT]:
            yield f"{refused:,} requests were refused because the key's credit ran out ({NO_CREDIT})"
        if not (view.finished and view.finished.complete):
            return
        if any(finding.severity == "error" for finding in standing.findings):
            return
        for name, each in sorted(self._workloads.items()):
            if each.uncancelled >= _ENOUGH_FOR_A_WORKLOAD and not each.judged:
                yield f"no reply of {name} could be checked: {each.why_unjudged}"
        if not self._valid:
            yield "nothing was tested: the load had no valid request"
        elif view.profile.mode == "hunt" and not counts.uncancelled:
            # A hunt leaves the requests that outlast their round, so on a very slow server it may leave them all.
            yield "nothing was tested: no valid request ended within its round; give a longer --duration"
        if counts.judged < min(_ENOUGH_REPLIES, _ENOUGH_SHARE * counts.uncancelled):
            yield (
                f"only {counts.judged:,} of {counts.uncancelled:,} valid requests that nobody cancelled got a reply "
                f"that could be checked; a pass needs {_ENOUGH_REPLIES}, or half"
            )
        if self._failed - standing.accepted_failures > _MOST_FAILED * self._valid:
            yield (
                f"{self._failed:,} of {self._valid:,} valid requests failed, which is over a tenth; "
                "if that is expected, add a rule for their finding under `findings`"
            )
