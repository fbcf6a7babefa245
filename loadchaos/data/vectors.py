"""Embedding vectors, reduced to what the checks need."""

from hashlib import blake2b
from math import dist, hypot, isfinite
from typing import Any

from msgspec import Struct

_SKETCH_SIZE = 32
"""A distance between two sketches of this size is within about a quarter of that between their vectors."""
_LARGEST_NORM = 1e100
"""Past this, sums of the values may overflow, so they count as not finite."""


class Vector(Struct, frozen=True):
    index: int
    size: int
    norm: float | None
    """None if a value is not a finite number."""
    sketch: tuple[float, ...] = ()
    """Sums of disjoint subsets of the values, with mixed signs. They stand in for the vector, which may take 100 KB."""


class Solo(Struct, frozen=True):
    """What one text gave when it was sent alone to the idle server."""

    vector: Vector
    tokens: int


class SoloVectors(Struct, frozen=True):
    size: int
    is_unit: bool
    """Every vector had a length of 1."""
    by_text: dict[str, Solo] = {}
    """By `key_of` the text. It is empty if the server does not repeat its vectors even alone."""
    tolerance: float = 0.0
    """The largest `distance` that batching explains."""
    adds_tokens: bool = False
    """A batch's count of tokens was the sum of its inputs' counts."""
    takes_base64: bool = True


def vector_of(index: int, values: list[Any]) -> Vector:
    if None in values or not isfinite(norm := hypot(*values)) or norm > _LARGEST_NORM:
        return Vector(index, len(values), None)
    step = 2 * _SKETCH_SIZE
    sums = (sum(values[at::step]) - sum(values[at + _SKETCH_SIZE :: step]) for at in range(_SKETCH_SIZE))
    return Vector(index, len(values), norm, tuple(float(f"{each:.5g}") for each in sums))


def distance(vector: Vector, solo: Vector) -> float:
    """As a share of the solo vector's length. Between unit vectors, 0.05 is a cosine of about 0.999."""
    return dist(vector.sketch, solo.sketch) / (solo.norm or 1)


def key_of(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=6).hexdigest()
