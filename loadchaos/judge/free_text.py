"""A message may hold free text, such as the model's output, with nothing to mark where that starts.

One message does not show it, but many do: they start or end alike, go on in many different ways, and hardly any of
them comes twice. Such wordings are a family, and one fault. A wording that keeps coming is a fixed message, and so is
never taken into a family, however well it fits.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from loadchaos.data.codes import Code
from loadchaos.data.finding import Finding
from loadchaos.data.wording import GAP, UNSPACED

CODES: tuple[Code, ...] = ("server-error", "server-log")
"""The causes of these codes are made from the server's own words."""
RECURRING = 3
"""A wording that has come this often is a fixed message."""
_LEAST_PHRASES, _LEAST_WORDS = 4, 12
"""So many ways to go on show free text. It takes more if each is one word, which may well name a part of the server."""
_LEAST_SHARE_ONCE = 2 / 3
"""This share of the wordings must have come just once. Fixed messages come again as a run goes on."""
_LEAST_STEADY_WORDS = 2
"""Many different faults share one word, such as "Error"."""

_PIECE = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+|\W")
_OUR_WORDS = re.compile(r"^(?:refused |declined |answered )?(?:HTTP \d+: )?")
"""What loadchaos puts before the server's words in a cause."""


class Family(NamedTuple):
    cause: str
    """What all of its wordings share, with a gap for the free text."""
    wordings: list[str]


def families(counts: Mapping[str, int]) -> list[Family]:
    """`counts` says how often each cause of one code has come."""
    pieces = {wording: _PIECE.findall(wording) for wording in counts}
    backwards = {wording: own[::-1] for wording, own in pieces.items()}
    candidates = [*_forks(pieces, counts), *_forks(backwards, counts)]
    # Among many wordings that end alike, a few start alike by chance. So the largest family goes first.
    found: list[Family] = []
    taken: set[str] = set()
    for family in sorted(candidates, key=lambda family: -len(family.wordings)):
        if taken.isdisjoint(family.wordings):
            found.append(family)
            taken.update(family.wordings)
    return found


def fits(wording: str, cause: str) -> bool:
    """Whether a wording starts and ends as a family's cause does."""
    start, end = cause.partition(GAP)[0], cause.rpartition(GAP)[2]
    return wording.startswith(start) and wording.endswith(end)


def summed(parts: Sequence[Finding]) -> Finding:
    """A copy of the first finding, with the counts of them all. What is known of the first alone is left out."""
    if len(parts) == 1:
        return replace(parts[0])
    traits: Counter[str] = Counter()
    logged: Counter[str] = Counter()
    for part in parts:
        traits.update(part.traits)
        logged.update(part.logged)
    checked = max(part.checked for part in parts)
    return replace(
        parts[0],
        count=sum(part.count for part in parts),
        probes=sum(part.probes for part in parts),
        last_at=max(part.last_at for part in parts),
        ingredients=[tag for tag in parts[0].ingredients if all(tag in part.ingredients for part in parts)],
        checked=checked,
        out_of=checked or max(part.out_of for part in parts),
        traits=dict(traits),
        logged=dict(logged),
        trigger=[],
        boundary="",
    )


def _forks(pieces: Mapping[str, list[str]], counts: Mapping[str, int]) -> Iterator[Family]:
    """Follow the wordings piece by piece, to the first place at which they part in the way that free text does."""
    groups = [(list(pieces), 0)]
    while groups:
        group, depth = groups.pop()
        branches: dict[str, list[str]] = defaultdict(list)
        for wording in group:
            if depth < len(pieces[wording]):
                branches[pieces[wording][depth]].append(wording)
        ways = sum(any(counts[wording] < RECURRING for wording in branch) for branch in branches.values())
        family = _family_of(group, counts, ways) if depth and ways >= _LEAST_PHRASES else None
        if family:
            yield family
        else:
            groups += [(branch, depth + 1) for branch in branches.values() if len(branch) >= _LEAST_PHRASES]


def _family_of(group: list[str], counts: Mapping[str, int], ways: int) -> Family | None:
    if sum(counts[wording] == 1 for wording in group) < _LEAST_SHARE_ONCE * len(group):
        return None
    rare = [wording for wording in group if counts[wording] < RECURRING]
    pieces = [_PIECE.findall(wording) for wording in rare]
    start = _common_start(pieces)
    end = _common_start([own[len(start) :][::-1] for own in pieces])[::-1]
    is_one_word = all(len(own) <= len(start) + 1 + len(end) for own in pieces)
    if is_one_word and ways < _LEAST_WORDS:
        return None
    cause = "".join((*start, GAP, *end))
    steady_words = [piece for piece in _PIECE.findall(_OUR_WORDS.sub("", cause)) if piece.isalpha()]
    if len(steady_words) < _LEAST_STEADY_WORDS:
        return None
    # Where the free text was quoted or was a number, the cause already has its gap.
    if cause in counts and cause not in rare:
        rare.append(cause)
    return Family(cause, rare)


def _common_start(wordings: list[list[str]]) -> list[str]:
    return [pieces[0] for pieces in takewhile(lambda pieces: len(set(pieces)) == 1, zip(*wordings, strict=False))]
