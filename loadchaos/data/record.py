"""The record of a run: all that the reports are made from."""

from typing import Literal

from msgspec import Struct, field

from loadchaos.data.action import Window
from loadchaos.data.baseline import Baseline, CacheSource
from loadchaos.data.coverage import Coverage, Uncounted
from loadchaos.data.finding import Finding
from loadchaos.data.histogram import Histogram
from loadchaos.data.profile import Profile
from loadchaos.data.tally import Tally, total
from loadchaos.data.upgrade import Upgrade
from loadchaos.data.verification import Verified

FORMAT = 3
Verdict = Literal["pass", "fail", "inconclusive"]
State = Literal["finished", "interrupted", "cut short", "still running"]
RoundKind = Literal["load", "script", "hunt", "reference", "gateway", "recheck"]
_UNFINISHED: dict[State, str] = {
    "interrupted": "The run was interrupted before its end.",
    "cut short": "The run was cut short: loadchaos was killed or lost its machine.",
    "still running": "The run is still going.",
}


class Gauges(Struct, omit_defaults=True):
    """What the server says of itself at one moment; None where it does not say."""

    running: float | None = None
    waiting: float | None = None
    kv: float | None = None
    """KV cache in use, 0 to 1."""
    generated: float | None = None
    prompted: float | None = None
    memory: float | None = None
    """Resident bytes."""
    descriptors: float | None = None
    started: float | None = None
    """Changes when the process restarts."""
    prompt_counters: int = 1
    """How many workers' counters `prompted` adds up. A prefill and a decode worker each count the same prompt."""
    lag_steps: int = 0
    """The gauges are refreshed once in this many decode steps; 0 when they are always fresh."""
    of_router: bool = False
    """`running` is a router's count of its own clients, which says nothing of what the engines hold."""
    preempted: float | None = None
    """How often a running request has been put back in the queue for lack of KV cache."""
    cache_queried: float | None = None
    cache_hit: float | None = None
    """The prompt tokens that were looked up in the prefix cache so far, and those that were found there."""
    caches: int = 1
    """How many engines, each with a KV cache of its own, these figures add up."""

    @property
    def busy(self) -> float | None:
        return None if self.running is None else self.running + (self.waiting or 0)


class TimeSlice(Struct):
    """A slice of the run. Slices widen as a run grows, so that a night has about 2,000."""

    start: float
    end: float
    tallies: dict[str, Tally] = {}
    """The load, by workload."""
    in_flight: int = 0
    """The most load requests open at once."""
    gauges: Gauges = field(default_factory=Gauges)
    """The last reading."""


class Round(Struct):
    number: int
    kind: RoundKind
    label: str
    start: float
    load_end: float
    """When its last request ended; the probes of the idle server follow."""
    end: float
    ingredients: list[str] = []
    sent_until: float = 0.0
    """When it stopped starting requests."""


class StageUse(Struct):
    """One level of a load."""

    label: str
    start: float
    seconds: float
    rate: float | None
    concurrency: int | None
    tally: Tally = field(default_factory=Tally)
    """The requests that were sent in it."""
    by_workload: dict[str, Tally] = {}
    """It is kept only until the stage has been held against the thresholds."""
    served: int = 0
    served_tokens: int = 0
    good: int = 0
    """Of the requests that ended in it: those completed, all their tokens, and those that count as goodput."""
    missed: list[str] | None = None
    """Why the server did not hold this level; None where nothing was asked of it."""


class Capacity(Struct):
    rate: float
    """The highest that held, in requests a second; 0 if none did."""
    interval: tuple[float, float | None]
    """That rate, and the lowest that did not hold, if any."""
    limit: str
    """What was missed at the latter."""
    recovered: bool | None


class Incident(Struct):
    """Something that loadchaos did to the run or the server."""

    at: float
    kind: Literal["restart", "fault", "pause"]
    text: str


class TesterHealth(Struct):
    workers: int = 0
    loop_lag: Histogram = {}
    """How late the load workers' timers fired."""
    cpu: float = 0.0
    """The busiest worker's share of one core while it had load."""
    local_errors: int = 0
    crowding: float = 1.0
    """The median number of runnable tasks for each core, where the server shares our machine; at least 1."""
    warnings: list[str] = []


class CacheUse(Struct):
    """The prefix cache over the whole run. Probes count too, as they do in the server's own counters."""

    source: CacheSource | None = None
    prompt_tokens: int = 0
    cacheable_tokens: int = 0
    cached_tokens: int = 0
    load_hit_rate: float | None = None
    hit_ttft: Histogram = {}
    miss_ttft: Histogram = {}


class AddedLatency(Struct):
    """What a gateway added to each stream: to its first token, to its mean gap and to its longest gap."""

    first: Histogram = {}
    gap: Histogram = {}
    longest_gap: Histogram = {}


class GatewayUse(Struct):
    forwarded: int = 0
    """The requests that reached the scripted upstream."""
    most_tries: int = 0
    honours_retry_after: bool | None = None
    added: dict[int, AddedLatency] = {}
    """By the number of streams."""


class Regression(Struct):
    """A finding, feature or figure that is worse than in an earlier run."""

    kind: Literal["finding", "feature", "figure"]
    name: str
    text: str
    old: float | str | None = None
    new: float | str | None = None
    interval: tuple[float, float] | None = None
    """95%, of new minus old."""


class Run(Struct):
    """What is known of the run as a whole. URLs and commands are already redacted."""

    version: str
    profile_name: str
    profile_yaml: str
    seed: int
    started: str
    """ISO 8601, UTC."""
    url: str
    launch: str = ""
    notes: dict[str, str] = {}
    state: Literal["running", "finished", "interrupted"] = "running"
    """A run that was killed stays `running`."""
    seconds: float = 0.0
    baseline: Baseline = field(default_factory=Baseline)
    doubts: list[str] = []
    """Why the run cannot pass."""
    caveats: list[str] = []
    """What limits the worth of a pass, without standing in its way."""
    regressions: list[Regression] = []
    """Against the old server, or the run that `--baseline` names."""
    against: Upgrade | None = None
    stopped_early: bool = False
    """The server went down, and was not brought back."""
    stages: list[StageUse] = []
    capacity: Capacity | None = None
    coverage: list[Coverage] = []
    uncounted: list[Uncounted] = []
    judged_by: Profile | None = None
    """As much of the profile as the judge reads, without addresses, commands and bodies.

    None if the run has no history to judge.
    """
    not_judged_again: list[str] = []
    """What `loadchaos judge` had to take over from the original run."""
    own_checks_replaced: bool = False
    """`loadchaos judge` ran the team's checks anew, so their results in the history are no longer this run's."""
    probes: Tally = field(default_factory=Tally)
    replicas: dict[str, Tally] = {}
    ingredients: list[str] = []
    """Those that a hunt could use."""
    pairs: list[tuple[str, str]] = []
    """Ingredients that were in flight together, each pair in alphabetical order."""
    launch_is_filled_in: bool = True
    """False if `launch` is the command as it was written, so that the values of its variables are not known."""
    tester: TesterHealth = field(default_factory=TesterHealth)
    cache: CacheUse = field(default_factory=CacheUse)
    verified: Verified | None = None
    """None where the run did not record it."""
    gateway: GatewayUse | None = None
    windows: list[Window] = []
    excused: dict[str, int] = {}
    """For each rule of blame, how many symptoms it excused."""
    allowed_losses: dict[str, int] = {}
    """The requests of the load whose loss a window allowed, by outcome: `failed` or `shed`."""


class Record(Struct):
    run: Run
    rounds: list[Round] = []
    slices: list[TimeSlice] = []
    incidents: list[Incident] = []
    findings: list[Finding] = []

    @property
    def verdict(self) -> Verdict:
        if (upgrade := self.run.against) and not self.run.regressions:
            return "pass" if self.run.state == "finished" and upgrade.doubts == [] else "inconclusive"
        if self.run.regressions or any(finding.severity == "error" for finding in self.findings):
            return "fail"
        return "pass" if self.run.state == "finished" and not self.run.doubts else "inconclusive"

    def state(self, *, is_live: bool = False) -> State:
        """`is_live` says that the run's process still exists, which the record cannot know."""
        if self.run.state != "running":
            return self.run.state
        return "still running" if is_live else "cut short"

    def reasons(self, *, is_live: bool = False) -> list[str]:
        """What stands in the way of a pass, findings aside."""
        doubts = self.run.doubts
        if self.run.against and self.run.against.doubts is not None:
            doubts = self.run.against.doubts
        state = self.state(is_live=is_live)
        if state in _UNFINISHED:
            return [_UNFINISHED[state], *doubts]
        return list(doubts)

    def load_total(self) -> Tally:
        return total(self.by_workload().values())

    @property
    def load_seconds(self) -> float:
        return sum(round.load_end - round.start for round in self.rounds)

    def by_workload(self) -> dict[str, Tally]:
        names = sorted({name for time_slice in self.slices for name in time_slice.tallies})
        return {name: total(w.tallies[name] for w in self.slices if name in w.tallies) for name in names}


def cautions(tester_warnings: list[str], *, is_shared: bool) -> list[str]:
    """What makes a run's figures suspect."""
    if not is_shared:
        return list(tester_warnings)
    return [*tester_warnings, "Somebody else was using the server, so its gauges and timings are not this run's alone."]
