"""When are the failures of one cause those of several bugs?

Each failure has marks: the areas of the server that its request used (`features.py`), and the errors that were logged
near it. A set of marks splits a cause when each has failures of its own, which have none of the others, and hardly any
failure has no such mark. A random fault, or a sick server, fails requests without them too. Failures that were open
together count as one incident, since one event may have failed them all.

Errors in the log need no more than that. Areas do, since most requests use some:

- Each area's own failures must be beyond chance among their neighbours, the requests that ended just before. So a mix
  that changes proves nothing. Only those neighbours count that have whatever else all the failures share.
- A failure counts only if its nearest such neighbour was without the marks. Otherwise the mix may just have changed.
- The length of the prompts must not explain them all.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, comb, inf

from loadchaos.data.finding import SentOp
from loadchaos.judge.check import Occurrence
from loadchaos.judge.features import AREAS, areas_of
from loadchaos.judge.rates import Kind, kind_of

_CHANCE = 1e-5
"""The accepted chance that an area's failures fall into it by accident. With all areas, that is under 1 in 10,000."""
_LEAST_INCIDENTS = 5
"""Each part needs so many, however rare its trigger is."""
_MOST_UNMARKED = 0.1
"""The failures that no mark explains may be this share of the smallest part's own."""
_KEPT_INCIDENTS, _WEIGHED_INCIDENTS = 32, 64
"""So many are kept for a group, the latest, and so many are weighed for an area."""

Marks = frozenset[str]


@dataclass
class Group:
    """The failures that have the same marks."""

    shared_traits: set[str]
    count: int = 0
    shortest_prompt: float = inf
    incidents: deque[tuple[Kind, Sequence[Kind]]] = field(default_factory=lambda: deque(maxlen=_KEPT_INCIDENTS))
    """A failure of each, with its neighbours."""
    latest_incident_at: float = -inf

    def add(self, failure: Occurrence, request: SentOp) -> None:
        kind = kind_of(request)
        self.count += 1
        self.shared_traits.intersection_update(kind.traits)
        self.shortest_prompt = min(self.shortest_prompt, request.cost)
        if request.row.sent > self.latest_incident_at:
            self.incidents.append((kind, failure.neighbours))
            self.latest_incident_at = failure.at


def is_proven(chosen: Marks, groups: Mapping[Marks, Group], longest_answered: Mapping[Marks, int]) -> bool:
    """Whether each of the chosen marks is the trigger of a bug of its own."""
    unmarked = _count(group for marks, group in groups.items() if marks.isdisjoint(chosen))
    parts: list[list[Group]] = []
    for mark in chosen:
        own = [group for marks, group in groups.items() if marks & chosen == {mark}]
        if sum(len(group.incidents) for group in own) < _LEAST_INCIDENTS or unmarked > _MOST_UNMARKED * _count(own):
            return False
        parts.append(own)
    if chosen.isdisjoint(AREAS):
        return True
    # Tools, images and long prompts all make a request long. So one as long must have passed, of a kind that does.
    failing = {marks.intersection(AREAS) for marks in groups} - {frozenset()}
    longest_spared = max((cost for areas, cost in longest_answered.items() if areas not in failing), default=0)
    if longest_spared < min(group.shortest_prompt for own in parts for group in own):
        return False
    return all(_chance(own, chosen, groups, unmarked) < _CHANCE for own in parts)


def _chance(own: list[Group], chosen: Marks, groups: Mapping[Marks, Group], unmarked: int) -> float:
    """That these failures would all use their area, if the requests that use none of the chosen ones failed alike."""
    shared_areas = frozenset(AREAS).intersection(*groups)
    shared_traits = set.intersection(*(group.shared_traits for group in groups.values()))
    incidents = [incident for group in own for incident in group.incidents][:_WEIGHED_INCIDENTS]
    chance = 1.0
    for failed, neighbours in incidents:
        area = areas_of(failed.api, failed.tags) & chosen
        alike = [areas_of(peer.api, peer.tags) for peer in neighbours if shared_traits.issubset(peer.traits)]
        # Each peer has this area or none of the chosen, and the nearest comes first.
        peers = [areas & chosen for areas in alike if areas >= shared_areas and areas & chosen <= area]
        if peers and not peers[0]:
            chance *= (peers.count(area) + 1) / (len(peers) + 1)
    # The unmarked failures speak against it, and might have been any of them all.
    exceptions = ceil(unmarked * len(incidents) / _count(own))
    return chance * comb(len(incidents) + exceptions, exceptions)


def _count(groups: Iterable[Group]) -> int:
    return sum(group.count for group in groups)
