"""The base class of the faults, and of the variants that need code."""

from loadchaos.sim.engine import Engine
from loadchaos.sim.hooks import Hook
from loadchaos.sim.jobs import Sequence


class Behaviour(Hook):
    """A hook that can read and change the engine that calls it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def when_batched(self, sequence: Sequence, share: float = 1.0) -> bool:
        """True for this share of the sequences that run in a batch with another request."""
        return bool(self.engine.neighbours(sequence.job)) and self.engine.rng.random() < share
