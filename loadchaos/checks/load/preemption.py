"""Whether the load ever made the server preempt. The replies of such a run are judged like any others."""

from collections.abc import Iterable, Iterator

from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, Scraped
from loadchaos.judge.check import Said, ServerCheck, covered
from loadchaos.judge.view import View

PREEMPTED = Check(
    "Requests are still served when the server preempts under pressure",
    "server-error",
    "the server's preemption counter did not rise: the load never overfilled its KV cache",
)


class Preemptions(ServerCheck):
    reads = (Scraped,)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._last: float | None = None
        self._count = 0.0
        self._is_counted = self._was_scraped = False

    def take(self, event: Event) -> Iterable[Said]:
        if isinstance(event, Scraped) and event.gauges:
            now = event.gauges.preempted
            if self._was_scraped and self.view.round.began.number:
                # SGLang's counter appears with the first preemption.
                self._count += max(0, (now or 0) - (self._last or 0))
            self._last, self._was_scraped, self._is_counted = now, True, self._is_counted or now is not None
        return ()

    def coverage(self) -> Iterator[Coverage]:
        if not self._is_counted:
            yield covered(PREEMPTED, 0, "the server's metrics showed no preemption counter")
        elif not self.view.gauges.sees_all:
            yield covered(PREEMPTED, 0, "several processes answer the metrics page, so a rise proves nothing")
        else:
            yield covered(PREEMPTED, int(self._count))
