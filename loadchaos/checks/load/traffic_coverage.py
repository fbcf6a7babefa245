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
from loadchaos.data.profile import Workload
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
        if self.completed:
            return "all ended too soon; raise its max_tokens"
        return "all were refused or failed"

    def add(self, row: Row, *, is_valid: bool) -> None:
        if is_valid and row.outcome != "cancelled":
            self.uncancelled += 1
        if is_valid and row.outcome == "completed":
            self.completed += 1
        if row.judged:
            self.judged += 1


class TrafficCoverage(ServerCheck):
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
                self._hunted = event.ingredients or self._hunted
                self._load_began = self._load_began or event.at
                if event.workloads is not None:
                    self._fitted = event.workloads
        return ()

    def _count(self, op: Op, row: Row) -> None:
        kind = self.view.round.began.kind
        if op.expect.status != row.status:  # A refusal that `expect` asks for is no doubt.
            self._statuses[row.status] += 1
        if op.tags and kind != "gateway":
            self._uses.update(without_unproven_adapters(set(took_effect(op, row)), op, self.view.baseline))
        if row.left:
            self._left[row.left] += 1
        is_valid = self._is_valid(op, row)
        if is_valid:
            self._valid += 1
        if is_valid and row.outcome == "failed":
            self._failed += 1
        self._all.add(row, is_valid=is_valid)
        if kind not in ("hunt", "gateway", "recheck"):
            self._workloads[row.workload].add(row, is_valid=is_valid)

    def _is_valid(self, op: Op, row: Row) -> bool:
        """Whether the server owed this request an answer."""
        if row.outcome in ("failed", "shed") and self.view.windows.allowing_failure(row):
            return False  # Its loss was our doing, like a cancel's.
        # A refusal that the user's `expect` asks for is a checked reply. One that our own ingredient asked for is not.
        return row.judged or not (op.expect.invalid or (op.expect.may_refuse and row.outcome == "completed"))

    def coverage(self) -> Iterator[Coverage]:
        yield from self._of_workloads()
        if not self.view.profile.upstream.port:
            yield from self._of_cancels()
        yield from self._of_ingredients()

    @property
    def _asked_workloads(self) -> list[Workload]:
        """A hunt sends its ingredients in their place."""
        if self.view.profile.mode == "hunt":
            return []
        return self.view.profile.workloads

    def _of_workloads(self) -> Iterator[Coverage]:
        names = {workload.name for workload in self._asked_workloads} | set(self._workloads)
        for script in self.view.profile.scripts:
            names.update(step.workload or script.name for step in script.requests)
        for name in sorted(names):
            judged, why = 0, "none of its requests was sent; run for longer, or raise its weight"
            if name in self._workloads:
                judged, why = self._workloads[name].judged, self._workloads[name].why_unjudged
            elif self._fitted is not None and name not in self._fitted:
                why = "the server does not take what it sends"
            yield covered(Check(f"Replies of the workload {name}", "server-error", why), judged)

    def _of_cancels(self) -> Iterator[Coverage]:
        why = "no client left at that point" if self.view.profile.chaos.cancel else "the profile has chaos.cancel: 0"
        for stage, words in STAGE_WORDS.items():
            yield covered(Check(f"The server survives clients that leave {words}", "crash", why), self._left[stage])

    def _of_ingredients(self) -> Iterator[Coverage]:
        asked = [name for workload in self._asked_workloads for name, share in workload.ingredients.items() if share]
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
            tried, minutes = len(uses) - uses.count(0), (self.view.now - self._load_began) / 60
            yield (
                f"This hunt checked only {self._all.judged:,} replies, and tried {tried} of its {len(self._hunted)} "
                f"ways to vary a request. To try each {_USES_IN_A_FULL_HUNT} times would take this server "
                f"{max(1, minutes * wanted / done):.0f} min or more."
            )

    def doubts(self, standing: Standing) -> Iterator[str]:
        wrong_key, no_credit = sum(self._statuses[status] for status in KEY_STATUSES), self._statuses[NO_CREDIT]
        if wrong_key:
            yield f"{wrong_key:,} requests were refused for their key (401 or 403)"
        if no_credit:
            yield f"{no_credit:,} requests were refused because the key's credit ran out ({NO_CREDIT})"
        finished, has_error = self.view.finished, any(finding.severity == "error" for finding in standing.findings)
        if finished and finished.complete and not has_error:
            yield from self._too_little_for_a_pass(standing)

    def _too_little_for_a_pass(self, standing: Standing) -> Iterator[str]:
        view, counts = self.view, self._all
        for name, workload in sorted(self._workloads.items()):
            if workload.uncancelled >= _ENOUGH_FOR_A_WORKLOAD and not workload.judged:
                yield f"no reply of {name} could be checked: {workload.why_unjudged}"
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
