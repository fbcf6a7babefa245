"""Objections to a server's behaviour: symptoms, and the findings that group them."""

from typing import Literal, Protocol

from msgspec import Struct

from loadchaos.data.baseline import Baseline
from loadchaos.data.codes import CODES, Code
from loadchaos.data.exchange import Exchange, Outcome, Row
from loadchaos.data.excuses import Excuse
from loadchaos.data.op import Op
from loadchaos.data.verification import WrongToken

Severity = Literal["error", "warning"]
Confidence = Literal["certain", "control", "hint"]
"""`certain`: no model can excuse it. `control`: an error only if it does not happen alone. `hint`: a warning."""

Key = tuple[str, str]
"""A finding's code and cause."""

FAILURE_CODES = ("server-error", "stream-cut", "stalled", "server-log")
"""A dying server causes these."""
RECENT_CANCEL_S = 5.0
OTHER_CAUSES = "other causes"
"""The cause of the finding that holds a code's rare causes, once it has too many to list."""
WORKLOAD, API, QUOTES = "workload ", "api ", "quotes "
"""A trait of a request is one of its ingredients, or starts with one of these. The last is of its error's message."""


class Symptom(Struct, frozen=True):
    code: Code
    cause: str
    """Symptoms with one code and one cause are one finding. Stable between runs."""
    title: str
    promised: str
    seen: str
    confidence: Confidence = "certain"
    where: str = ""
    mark: str = ""
    """The offending text, as it stands in the reply."""
    check: str = ""
    """The name of the check that objects. The finding's rate is over the requests on which it could have failed."""


def may_be_a_casualty(symptom: Symptom) -> bool:
    """Whether a death of the server would explain it. Of the hints, only a failed request is grave enough."""
    return symptom.code in FAILURE_CODES and (symptom.confidence != "hint" or symptom.code == "server-error")


class Judgement(Struct, frozen=True):
    outcome: Outcome
    symptoms: list[Symptom] = []
    judged: bool = False
    """The reply got far enough for its workload's promise to be checked."""
    checked: tuple[str, ...] = ()
    """The names of the checks that could have failed on this exchange."""
    excused: tuple[Excuse, ...] = ()
    """For each symptom that was left out, the rule."""
    bugs: dict[str, str] | None = None
    """The checks that threw, each with what it threw."""


class SentOp(Struct):
    """An op with its actual timings."""

    op: Op
    row: Row
    size: int = 0
    """Of the body, in bytes."""
    cost: int = 0
    """The tokens that its prompt was estimated to have when it was sent, media included."""

    @property
    def prompt_tokens(self) -> int:
        """What it takes to prefill: the server's own count once that is known, and until then the estimate."""
        return self.row.prompt_tokens or self.cost

    @property
    def prefill_work(self) -> int:
        """The same in terms of time: the usual prompt tokens that would take as long."""
        return self.prompt_tokens * self.op.prefill_factor


class DoneAction(Struct):
    """An op with an action, and when its window was open."""

    op: Op
    key: str
    start: float
    end: float | None = None


class Reference(Struct):
    """The reply that another one should have matched, or the one that scored it: then its op has `scores_from`."""

    exchange: Exchange
    limit: float
    """The largest shift of a logprob that noise explains."""


class Example(Struct, omit_defaults=True):
    symptom: Symptom
    exchange: Exchange
    reference: Reference | None = None
    wrong_token: WrongToken | None = None
    met: tuple[str, ...] = ()
    """What a wrongly computed request had met besides load, such as `a preemption`."""


class Reproduction(Struct):
    """What shrink made of a finding."""

    requests: int
    cancels: int
    recurred: int
    trials: int
    profile: str
    script: str
    report: str
    actions: int = 0


class OtherCause(Struct, array_like=True):
    cause: str
    severity: Severity
    count: int


class PartialCause(Struct):
    """What is known of the faults behind a cause that was cut short."""

    known: list[str] = []
    """The whole causes of the finding's examples."""
    sure_starts: list[str] = []
    """A fault whose cause or message starts with one of these is the same fault."""
    possible_starts: list[str] = []
    """One that starts with one of these may be."""


class Split(Struct):
    """What tells a finding from the others whose symptoms have the same cause."""

    cause: str
    """That of the symptoms. The finding's own has its trigger added."""
    traits: list[str] = []
    """Its requests had one of these."""
    logged: str = ""
    """Or else the server logged this with them."""


class Finding(Struct):
    id: str
    code: Code
    cause: str
    severity: Severity
    title: str
    promised: str
    seen: str
    at: float
    """When it first showed, on the run's clock."""
    round: int
    count: int = 1
    last_at: float = 0.0
    out_of: int = 0
    """The requests of the load that could have shown it; 0 when it is not a matter of single requests."""
    casualties: int = 0
    muted: str = ""
    """Why the profile turned it into a warning."""
    control: str = ""
    boundary: str = ""
    log: str = ""
    ingredients: list[str] = []
    """What all of the affected requests had in common."""
    by_replica: dict[str, tuple[int, int]] = {}
    """Count and out_of, by the header that `target.replica_header` names."""
    examples: list[Example] = []
    traffic: list[SentOp] = []
    """The requests that led up to `at`, oldest first."""
    actions: list[DoneAction] = []
    """Those that were done in the time of `traffic`, oldest first."""
    reproduction: Reproduction | None = None
    cause_is_logged: bool = False
    """The cause of this crash is the signature of a log entry, and so tells it from other crashes."""
    partial_cause: PartialCause | None = None
    """Given where `cause` says too little to identify the fault."""
    probes: int = 0
    """How many of `count` were loadchaos's own requests, which are in no rate."""
    check: str = ""
    checked: int = 0
    """The requests of the load on which `check` could have failed. `out_of` is those of them that have the trigger."""
    trigger: list[str] = []
    """It takes a request with one of these traits, since the others were spared beyond chance."""
    traits: dict[str, int] = {}
    """How many of the failing requests had each trait."""
    needs: dict[str, bool] = {}
    """Of a corruption: True for a condition that it surely needs, and False for one without which it often came."""
    logged: dict[str, int] = {}
    """The causes of the errors in the server's log that came with these failures, each with its count."""
    others: list[OtherCause] = []
    """What a finding of other causes holds, or the wordings of one with free text. The most frequent come first."""
    split: Split | None = None
    """Given where two bugs have one cause, and this finding is one of them."""

    @property
    def plain_cause(self) -> str:
        """The cause of its symptoms."""
        return self.split.cause if self.split else self.cause

    @property
    def has_free_text(self) -> bool:
        return bool(self.others) and self.cause != OTHER_CAUSES

    @property
    def has_coarse_rate(self) -> bool:
        """It is not known which requests could have failed, so `out_of` is all those of the workloads that did."""
        return self.out_of > 0 and not self.checked

    @property
    def in_load(self) -> int:
        return self.count - self.probes

    @property
    def in_flight(self) -> list[SentOp]:
        return [
            each
            for each in self.traffic
            if each.row.sent <= self.at and (each.row.end is None or each.row.end >= self.at)
        ]

    @property
    def cancels_before(self) -> list[SentOp]:
        """The clients that left just before it, latest first."""
        left = [
            each for each in self.traffic if each.row.left and 0 <= self.at - (each.row.end or 0) <= RECENT_CANCEL_S
        ]
        return sorted(left, key=lambda each: -(each.row.end or 0))


def worst_first(findings: list[Finding]) -> list[Finding]:
    """Errors before warnings, and then by the gravity of their codes."""
    return sorted(findings, key=lambda finding: (finding.severity != "error", CODES.index(finding.code)))


class ReplyJudge(Protocol):
    """All the checks of one reply, as one pure function."""

    def __call__(self, exchange: Exchange, baseline: Baseline, twin: Exchange | None = None) -> Judgement: ...
