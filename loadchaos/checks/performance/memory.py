"""Whether memory that keeps growing is a leak, or a bounded cache that has not filled yet.

A load of ever new prompts and schemas makes both grow alike. So a trend is only a suspicion, and the run then sends
one set of requests several times over (traffic/repeats.py). A cache has them after the first round, and stops growing.
A leak goes on as fast as before.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from loadchaos.checks.performance.trend import Rise
from loadchaos.data.finding import Symptom
from loadchaos.traffic import repeats

_AS_FAST, _STOPPED = 0.75, 0.25
"""The growth for each repeated request, as a share of that in the trend. In between, it has slowed but not stopped."""
_NOISE_BYTES = 10e6
"""An allocator moves the resident size by about this much by itself."""
_LEAST_NOISE_BYTES, _SCATTERS = 2e6, 2
"""Where the run showed that this one moves it less, growth counts from so many times the scatter of its readings."""
_ANOTHER_RUN = "a longer run, or one with the server's caches made small, would settle it"


@dataclass(frozen=True)
class _Repeated:
    """What the repeats showed."""

    requests: int
    grown: float
    is_steady: bool
    """Memory rose in all rounds but at most one."""

    def share_of(self, rise: Rise) -> float:
        return self.grown / max(1, self.requests) / rise.per_request


def _noise_bytes(rise: Rise) -> float:
    """The repeats are a tenth of a run, so a leak that is large over the run may be small in them."""
    if not rise.is_large:
        return _NOISE_BYTES
    return min(_NOISE_BYTES, max(_LEAST_NOISE_BYTES, _SCATTERS * rise.scatter))


class Memory:
    def __init__(self) -> None:
        self.rises: list[Rise] = []
        self.readings: list[tuple[int, float]] = []
        """After each round of repeats on the present process: the run's requests so far, and the resident bytes."""

    def symptoms(self) -> Iterator[tuple[Symptom, float]]:
        """Each with its time."""
        for rise in self.rises:
            symptom, _ = self._verdict(rise)
            if symptom:
                yield symptom, rise.until

    def doubts(self) -> Iterator[str]:
        if any(self._verdict(rise)[1] for rise in self.rises):
            yield f"memory kept growing, and neither a leak nor a cache that is filling was ruled out; {_ANOTHER_RUN}"

    def _repeated(self) -> _Repeated | None:
        if len(self.readings) < repeats.ROUNDS:
            return None
        (began, first), (ended, last) = self.readings[0], self.readings[-1]
        pauses = [after for (_, before), (_, after) in pairwise(self.readings) if after <= before]
        return _Repeated(ended - began, last - first, is_steady=len(pauses) <= 1)

    def _verdict(self, rise: Rise) -> tuple[Symptom | None, bool]:
        """The symptom, if any, and whether the suspicion is still open."""
        repeated, symptom = self._repeated(), rise.symptom()

        def warning(words: str) -> Symptom:
            return replace(symptom, seen=f"{symptom.seen}; {words}", confidence="hint")

        if repeated is None:
            if not rise.is_large:
                return None, False
            return warning(f"no requests were repeated, so a bounded cache may be filling; {_ANOTHER_RUN}"), True
        share = repeated.share_of(rise)
        again = (
            f"by {repeated.grown / 1e6:+,.1f} MB over {repeated.requests:,} requests that the server had seen before"
        )
        if share >= _AS_FAST and repeated.is_steady and repeated.grown >= _noise_bytes(rise):
            if replace(rise, late=max(rise.late, self.readings[-1][1])).is_large:
                seen = f"{symptom.seen}; and then {again}, which no cache of them explains"
                return replace(symptom, seen=seen), False
            return warning(f"and then {again}; that is too little to call a leak, and {_ANOTHER_RUN}"), True
        if not rise.is_large:
            return None, False
        if share >= _STOPPED:
            return warning(f"and then {again}, which is too slow or too uneven to show a leak; {_ANOTHER_RUN}"), True
        cache = "so a cache of new prompts or schemas explains it, and may or may not be bounded"
        return warning(f"but then only {again}, {cache}; {_ANOTHER_RUN}"), False
