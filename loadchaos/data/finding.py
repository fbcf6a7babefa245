"""Objections to a server's behaviour: symptoms, and the findings that group them."""

from typing import Literal

from msgspec import Struct, field

from loadchaos.data.codes import Code
from loadchaos.data.exchange import Exchange, Outcome, Row
from loadchaos.data.op import Op

Severity = Literal["error", "warning"]
Confidence = Literal["certain", "control", "hint"]
"""`certain`: no model can excuse it. `control`: an error only if it does not happen alone. `hint`: a warning."""

RECENT_CANCEL_S = 5.0


class Symptom(Struct, frozen=True):
    code: Code
    cause: str
    """Symptoms with one code and one cause are one finding. Stable between runs."""
    title: str
    promised: str
    seen: str
    confidence: Confidence = field(default="certain", name="grounds")
    """It is stored under the name that format 1 gave it."""
    where: str = ""
    mark: str = ""
    """The offending text, as it stands in the reply."""


class Judgement(Struct, frozen=True):
    outcome: Outcome
    symptoms: list[Symptom] = []
    judged: bool = False
    """The reply got far enough for its workload's promise to be checked."""
    checked: tuple[str, ...] = ()
    """The names of the checks that could have failed on this exchange."""


class SentOp(Struct):
    """An op with its actual timings."""

    op: Op
    row: Row
    size: int = 0
    """Of the body, in bytes."""


class Reference(Struct):
    """The reply that another one should have matched."""

    exchange: Exchange
    limit: float
    """The largest shift of a logprob that noise explains."""


class Example(Struct, omit_defaults=True):
    symptom: Symptom
    exchange: Exchange
    reference: Reference | None = None


class Reproduction(Struct):
    """What shrink made of a finding."""

    requests: int
    cancels: int
    recurred: int
    trials: int
    profile: str
    script: str
    report: str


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
    """The requests that could have shown it; 0 when it is not a matter of single requests."""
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
    reproduction: Reproduction | None = None
    cause_is_logged: bool = False
    """The cause of this crash is the signature of a log entry, and so tells it from other crashes."""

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
