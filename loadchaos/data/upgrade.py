"""A new server beside an old one: what differs, and whether that stands in the way of shipping it."""

from typing import Literal

from msgspec import Struct

from loadchaos.data.codes import Code
from loadchaos.data.finding import Severity
from loadchaos.data.text import milliseconds, number, percent

Unit = Literal["/s", "ms", "share"]
Judgement = Literal["worse", "better", "within tolerance", "no clear change", "too little data", "not judged"]
Status = Literal["new", "gone", "shared", "unconfirmed"]
_LABELS = {"Shed": "Refused as overloaded"}
"""Plain words for the figures whose names in the JSON are not."""


class Change(Struct):
    """One figure, on two servers or in two runs."""

    name: str
    unit: Unit
    old: float
    new: float
    interval: tuple[float, float] | None
    """95%, of new minus old."""
    judgement: Judgement

    @property
    def label(self) -> str:
        return _LABELS.get(self.name, self.name)

    def shown(self, amount: float) -> str:
        """An amount in this figure's unit."""
        if self.unit == "ms":
            return milliseconds(amount)
        if self.unit == "share":
            return percent(amount)
        return number(amount)


class Recheck(Struct):
    """The traffic of an error that only the new server had was sent to both again."""

    code: Code
    cause: str
    on_new: tuple[int, int] = (0, 0)
    on_old: tuple[int, int] = (0, 0)
    """How often the error showed, and in how many trials."""


class LogprobShift(Struct):
    prompts: int
    shifted: int
    """The prompts whose logprobs differ between the servers by more than `limit`."""
    median: float
    limit: float
    """What the noisier server's own batching explains."""


class Sides(Struct):
    """One finding on both servers."""

    status: Status
    code: Code
    cause: str
    severity: Severity
    title: str
    new_id: str
    old_id: str
    """Each is empty if that server's run does not have it."""
    new_count: int
    old_count: int
    why: str = ""

    @property
    def word(self) -> str:
        return "regression" if (self.status, self.severity) == ("new", "error") else self.status


class Upgrade(Struct):
    old_url: str
    old_server: str = ""
    pairs: int = 0
    """The rounds that both servers got."""
    rechecks: list[Recheck] = []
    shift: LogprobShift | None = None
    findings: list[Sides] = []
    changes: list[str] = []
    """What differs without being worse, such as the chat template."""
    figures: list[Change] = []
    doubts: list[str] | None = None
    """Why there is too little evidence to ship; None until the two runs have been compared."""
