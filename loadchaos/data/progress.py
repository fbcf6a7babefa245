"""A run as it stands, for the live display."""

from collections.abc import Callable

from msgspec import Struct, field

from loadchaos.data.finding import Finding
from loadchaos.data.record import Gauges
from loadchaos.data.tally import Tally


class Progress(Struct):
    phase: str
    elapsed: float
    share: float | None = None
    """Of the load done."""
    left: float | None = None
    """Seconds."""
    in_flight: int = 0
    total: Tally = field(default_factory=Tally)
    """All load so far."""
    recent: Tally = field(default_factory=Tally)
    """The last few seconds."""
    recent_s: float = 0.0
    gauges: Gauges = field(default_factory=Gauges)
    findings: list[Finding] = []
    messages: list[str] = []
    """New since the last call."""


class Status:
    """What the run is doing, for the user who waits."""

    def __init__(self) -> None:
        self.phase = "starting"
        self.done_share: Callable[[], tuple[float | None, float | None]] = lambda: (None, None)
        """Gives the share of the work that is done, and the seconds left."""
        self.messages: list[str] = []
        """Those that have not been shown yet."""
