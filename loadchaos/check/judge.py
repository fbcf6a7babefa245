"""The judge: a pure, incremental fold over a history. The same one runs during a run and on a stored run."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from loadchaos.check.server.cache import Cache
from loadchaos.check.server.canaries import Canaries
from loadchaos.check.server.capacity import CapacitySearch
from loadchaos.check.server.controls import Controls
from loadchaos.check.server.corruption import Corruption
from loadchaos.check.server.earned import Earned
from loadchaos.check.server.features import Features
from loadchaos.check.server.freeze import Freezes
from loadchaos.check.server.gateway import Gateway
from loadchaos.check.server.liveness import Liveness
from loadchaos.check.server.logs import Logs
from loadchaos.check.server.nan_logits import NanLogits
from loadchaos.check.server.own import Own
from loadchaos.check.server.preemption import Preemptions
from loadchaos.check.server.process_faults import ProcessFaults
from loadchaos.check.server.reached import Reached
from loadchaos.check.server.release import Release
from loadchaos.check.server.replies import Replies
from loadchaos.check.server.silence import Silences
from loadchaos.check.server.slo import Demands
from loadchaos.check.server.soak import Soak
from loadchaos.check.server.stages import Stages
from loadchaos.check.server.state import ServerCheck, State
from loadchaos.check.server.streaming import Streaming
from loadchaos.check.server.tester import Tester
from loadchaos.data.coverage import Coverage
from loadchaos.data.events import Event
from loadchaos.data.finding import Finding
from loadchaos.data.profile import Profile
from loadchaos.data.questions import Question
from loadchaos.data.record import Run


class Judge:
    def __init__(self, profile: Profile) -> None:
        self.state = state = State(profile)
        self.liveness, self.canaries, self.silences = Liveness(state), Canaries(state), Silences(state)
        self.controls, self.freezes, self._tester = Controls(state), Freezes(state), Tester(state)
        self.corruption, self.gateway, self.soak = Corruption(state), Gateway(state), Soak(state)
        self._cache, self._reached = Cache(state), Reached(state)
        self.stages = CapacitySearch(state) if profile.mode == "capacity" else Stages(state)
        # Checks take each event, ask their questions and list their coverage in this order.
        self._checks: list[ServerCheck] = [
            self._tester,
            self.liveness,
            self.canaries,
            self.silences,
            Features(state),
            Replies(state),
            self._reached,
            Earned(state, self._reached),
            Release(state),
            Logs(state),
            self.corruption,
            Streaming(state),
            NanLogits(state),
            self.controls,
            self.freezes,
            self.soak,
            ProcessFaults(state),
            self._cache,
            Preemptions(state),
            Demands(state, self._cache.figures),
            self.stages,
            Own(state),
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
        self.state.take(event)
        for check in self._readers[type(event)]:
            check.take(event)

    def questions(self, now: Callable[[], float]) -> Iterator[Question]:
        """What the judge wants to know now. Each question is worked out once the one before has been answered."""
        for check in self._checks:
            yield from check.questions(now())

    def findings(self) -> list[Finding]:
        return self.state.ledger.refresh()

    def coverage(self) -> list[Coverage]:
        return [entry for check in self._checks for entry in check.coverage()]

    def doubts(self) -> list[str]:
        """Why the run cannot pass, findings aside."""
        doubts, finished = [doubt for check in self._checks for doubt in check.doubts()], self.state.finished
        if finished and finished.reason:
            return [finished.reason, *doubts]
        if finished and not finished.complete and all(each.severity == "warning" for each in self.findings()):
            return ["the server went down before the run was over", *doubts]
        return doubts

    def enter_in(self, run: Run) -> None:
        """Bring the judge's part of a run's record up to date."""
        run.baseline, run.coverage, run.doubts = self.state.baseline, self.coverage(), self.doubts()
        run.caveats = [caveat for check in self._checks for caveat in check.caveats()]
        run.tested = [
            f"{each.check}: {each.judged:,}" + f" ({each.note})" * bool(each.note)
            for each in run.coverage
            if each.judged
        ]
        run.untested = [f"{each.check}: {each.why}" for each in run.coverage if not each.judged]
        self.state.tester.workers, self.state.tester.warnings = run.tester.workers, list(self._tester.warnings())
        unseen = self._reached.unseen
        run.pairs = [pair for pair in run.pairs if unseen.isdisjoint(pair)]
        run.cache = self._cache.figures.result()
        run.gateway = self.gateway.figures if self.state.profile.upstream.port else None
        run.stages, run.capacity = self.stages.stages, self.stages.capacity
        run.tester = self.state.tester
