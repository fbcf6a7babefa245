"""What is known of the server, as the history has shown it so far."""

from msgspec.structs import replace

from loadchaos.data import events
from loadchaos.data.baseline import Baseline
from loadchaos.data.events import Event


class Knowledge:
    reads: tuple[type[Event], ...] = (events.Learned, events.StrangersSeen)

    def __init__(self) -> None:
        self.baseline = Baseline()

    def take(self, event: Event) -> None:
        match event:
            case events.Learned():
                self.baseline = event.baseline
            case events.StrangersSeen():
                self.baseline = replace(self.baseline, shared=True)
