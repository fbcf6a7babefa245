"""Faults that give an input the wrong vector while another request runs."""

from loadchaos.sim import vectors
from loadchaos.sim.behaviour import Behaviour
from loadchaos.sim.jobs import Sequence


class SwappedVectors(Behaviour):
    last: tuple[Sequence, list[float]] | None = None

    def on_vector(self, sequence: Sequence) -> None:
        before, self.last = self.last, (sequence, sequence.vector)
        if before and before[0].job is not sequence.job and self.when_batched(sequence, 1 / 5):
            sequence.vector = before[1]


class ReorderedVectors(Behaviour):
    """The inputs are sorted by length to save padding, and their vectors are not put back."""

    def on_vector(self, sequence: Sequence) -> None:
        inputs, others = sequence.job.sequences, self.engine.neighbours(sequence.job)
        if all(each.finish for each in inputs) and any(other.generated for other in others):
            ordered = [each.vector for each in sorted(inputs, key=lambda each: each.params.prompt_tokens)]
            for each, vector in zip(inputs, ordered, strict=True):
                each.vector = vector


class CorruptVectors(Behaviour):
    def on_vector(self, sequence: Sequence) -> None:
        if self.when_batched(sequence, 1 / 20):
            garbage = vectors.direction(self.engine.rng.getrandbits(32))
            sequence.vector = vectors.unit([a + 0.3 * b for a, b in zip(sequence.vector, garbage, strict=True)])


class ZeroVectors(Behaviour):
    def on_vector(self, sequence: Sequence) -> None:
        if self.when_batched(sequence, 1 / 20):
            sequence.vector = [0.0] * len(sequence.vector)


HOOKS: dict[str, type[Behaviour]] = {
    "swapped-vectors": SwappedVectors,
    "reordered-vectors": ReorderedVectors,
    "corrupt-vectors": CorruptVectors,
    "zero-vectors": ZeroVectors,
}
