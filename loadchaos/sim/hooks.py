"""The few points at which a fault or an oddity can reach into the healthy engine."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loadchaos.sim.engine import Engine
    from loadchaos.sim.jobs import Job, Piece, Sequence
    from loadchaos.sim.metrics import Stats
    from loadchaos.sim.request import Refusal


class Hook:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def arrive(self, job: Job) -> bool:
        """A valid request came. Raise a Refusal to refuse it, or return False to keep it out of the queue."""
        return True

    def refuse(self, refusal: Refusal) -> None:
        """A request was refused."""

    def lose_upload(self) -> None:
        """A client left before its body was complete."""

    def start(self, sequence: Sequence) -> None:
        """The prefill is over, and the script can still be rewritten."""

    def emit(self, sequence: Sequence, piece: Piece) -> Piece:
        """A token was generated. Return what the client gets."""
        return piece

    def leave(self, job: Job) -> bool:
        """A client left an unfinished request. Return False to skip the abort."""
        return True

    def release(self, sequence: Sequence) -> None:
        """A sequence gave up its slot."""

    def pace(self) -> float:
        """A factor on the time of the next step."""
        return 1.0

    def observe(self, stats: Stats) -> None:
        """The figures are about to be shown in /metrics or the log."""

    def lose_worker(self) -> bool:
        """The engine's child process died. Return False to let that pass unnoticed."""
        return True

    def sometimes(self, sequence: Sequence, share: float = 1.0) -> bool:
        """True for this share of the sequences that have another request beside them."""
        return bool(self.engine.neighbours(sequence.job)) and self.engine.rng.random() < share
