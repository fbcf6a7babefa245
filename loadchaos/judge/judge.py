"""The judge: a pure, incremental fold over a history. The same one runs during a run and on a stored run."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from loadchaos.checks.cache.misses import Cache
from loadchaos.checks.computation.corruption import Corruption
from loadchaos.checks.computation.streaming import Streaming
from loadchaos.checks.liveness.alive import Liveness
from loadchaos.checks.liveness.canaries import Canaries
from loadchaos.checks.liveness.logs import Logs
from loadchaos.checks.liveness.process_faults import ProcessFaults
from loadchaos.checks.liveness.release import Release
from loadchaos.checks.liveness.silence import Silences
from loadchaos.checks.load.earned import Earned
from loadchaos.checks.load.preemption import Preemptions
from loadchaos.checks.load.reached import Reached
from loadchaos.checks.load.tester import Tester
from loadchaos.checks.own.results import Own
from loadchaos.checks.performance.capacity import CapacitySearch
from loadchaos.checks.performance.freeze import Freezes
from loadchaos.checks.performance.slo import Demands
from loadchaos.checks.performance.soak import Soak
from loadchaos.checks.performance.stages import Stages
from loadchaos.checks.reply.features import Features
from loadchaos.checks.reply.nan_logits import NanLogits
from loadchaos.checks.reply.replies import Replies
from loadchaos.data.coverage import Coverage
from loadchaos.data.events import Event
from loadchaos.data.finding import Finding
from loadchaos.data.profile import Profile
from loadchaos.data.questions import Question
from loadchaos.data.record import Run
from loadchaos.gateway.whole_run import Gateway
from loadchaos.judge.controls import Controls
from loadchaos.judge.view import ServerCheck, View


class Judge:
    def __init__(self, profile: Profile) -> None:
        self.view = view = View(profile)
        self.liveness, self.canaries, self.silences = Liveness(view), Canaries(view), Silences(view)
        self.controls, self.freezes, self._tester = Controls(view), Freezes(view), Tester(view)
        self.corruption, self.gateway, self.soak = Corruption(view), Gateway(view), Soak(view)
        self._cache, self._reached = Cache(view), Reached(view)
        self.stages = CapacitySearch(view) if profile.mode == "capacity" else Stages(view)
        # Checks take each event, ask their questions and list their coverage in this order.
        self._checks: list[ServerCheck] = [
            self._tester,
            self.liveness,
            self.canaries,
            self.silences,
            Features(view),
            Replies(view),
            self._reached,
            Earned(view, self._reached),
            Release(view),
            Logs(view),
            self.corruption,
            Streaming(view),
            NanLogits(view),
            self.controls,
            self.freezes,
            self.soak,
            ProcessFaults(view),
            self._cache,
            Preemptions(view),
            Demands(view, self._cache.figures),
            self.stages,
            Own(view),
        ]
        if profile.upstream.port:
            # The other checks are of a model and its engine, and a scripted upstream has neither.
            kept = (Tester, Liveness, Silences, Replies, Earned, Logs, ProcessFaults, Demands, Own)
            self._checks = [*(each for each in self._checks if isinstance(each, kept)), self.gateway]
        self._readers: defaultdict[type[Event], list[ServerCheck]] = defaultdict(list)
        for check in self._checks:
            for kind in check.reads:
                self._readers[kind].append(check)

    def take(self, event: Event) -> None:
        self.view.take(event)
        for check in self._readers[type(event)]:
            check.take(event)

    def questions(self, now: Callable[[], float]) -> Iterator[Question]:
        """What the judge wants to know now. Each question is worked out once the one before has been answered."""
        for check in self._checks:
            yield from check.questions(now())

    @property
    def is_down(self) -> bool:
        return self.liveness.is_down

    @property
    def has_held_failures(self) -> bool:
        return bool(self.view.ledger.held)

    def findings(self) -> list[Finding]:
        return self.view.ledger.refresh()

    def coverage(self) -> list[Coverage]:
        return [entry for check in self._checks for entry in check.coverage()]

    def doubts(self) -> list[str]:
        """Why the run cannot pass, findings aside."""
        doubts, finished = [doubt for check in self._checks for doubt in check.doubts()], self.view.finished
        if finished and finished.reason:
            return [finished.reason, *doubts]
        if finished and not finished.complete and all(each.severity == "warning" for each in self.findings()):
            return ["the server went down before the run was over", *doubts]
        return doubts

    def enter_in(self, run: Run) -> None:
        """Bring the judge's part of a run's record up to date."""
        run.baseline, run.coverage, run.doubts = self.view.baseline, self.coverage(), self.doubts()
        run.caveats = [caveat for check in self._checks for caveat in check.caveats()]
        run.tested = [
            f"{each.check}: {each.judged:,}" + f" ({each.note})" * bool(each.note)
            for each in run.coverage
            if each.judged
        ]
        run.untested = [f"{each.check}: {each.why}" for each in run.coverage if not each.judged]
        self.view.tester.workers, self.view.tester.warnings = run.tester.workers, list(self._tester.warnings())
        unseen = self._reached.unseen
        run.pairs = [pair for pair in run.pairs if unseen.isdisjoint(pair)]
        run.cache = self._cache.figures.result()
        run.gateway = self.gateway.figures if self.view.profile.upstream.port else None
        run.stages, run.capacity = self.stages.stages, self.stages.capacity
        run.tester = self.view.tester
