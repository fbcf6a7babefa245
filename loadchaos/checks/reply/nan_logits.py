"""Runs of `!` that one kind of request gets most of the time.

NaN logits often come from the request alone, as when a long prompt overflows. They then recur with no other load, and
so pass the controls. But a model writes such a run only now and then, whatever it is asked. So the other requests are
the control here: it is an error if most replies past some prompt length, or with some ingredient, show it.

NaN logits may also come from a neighbour in the batch, too rarely for the controls. A model cannot see its neighbours,
so it is an error too if the runs fall on the requests that ran beside one kind of request, beyond chance.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import accumulate
from math import inf

from loadchaos.apis import promises_of
from loadchaos.checks.reply.text import NAN_LIKE
from loadchaos.data import events
from loadchaos.data.events import Event
from loadchaos.data.finding import SentOp, Symptom
from loadchaos.data.stats import chance_of_split
from loadchaos.judge.check import (
    LaterEvidence,
    Said,
    ServerCheck,
)
from loadchaos.judge.controls import LEAST_COUNT
from loadchaos.judge.tolerances import BANGS
from loadchaos.judge.traffic import KEPT_REQUESTS
from loadchaos.judge.view import View

_LONG_PROMPT_TOKENS = 1024
"""A user's prompts may ask for such a run. Their length is taken to be the cause only from here on."""
_CHANCE = 0.001
"""The accepted chance that a model's own runs fall beside any one kind of request."""


_KEY = "degenerate", NAN_LIKE


class NanLogits(ServerCheck):
    reads = (events.Ended, events.SentAlone, events.Measured, events.LoadEnded, events.LoadCleared)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._failed_keys: deque[str] = deque(maxlen=KEPT_REQUESTS)
        self._workloads: set[str] = set()
        self._shared_tags: set[str] | None = None
        self._has_news = self._came_alone = self._is_proven = False

    def take(self, event: Event) -> Iterable[Said]:
        match event:
            case events.Ended():
                if event.symptoms and _has_a_run(event.symptoms):
                    self._note(self.view.traffic.ended[-1])
            case events.SentAlone():
                self._came_alone |= _has_a_run(self.view.symptoms_of(event.exchange))
            case _ if self._has_news and not self._is_proven:
                self._has_news, proof = False, self._proof()
                if proof:
                    self._is_proven = True
                    return [LaterEvidence(_KEY, proof, "error")]
        return ()

    def _note(self, request: SentOp) -> None:
        tags = set(request.op.tags)
        self._failed_keys.append(request.row.key)
        self._workloads.add(request.row.workload)
        self._shared_tags = tags if self._shared_tags is None else self._shared_tags & tags
        self._has_news = True

    def _proof(self) -> str:
        """Why the model cannot have written the runs; empty if it may have."""
        failed_keys = set(self._failed_keys)
        peers = self._peers(failed_keys)
        for (kind, is_users), requests in self._by_kind(peers).items():
            if evidence := _evidence(requests, failed_keys, is_users=is_users):
                return f"Of the requests {kind}, {evidence}: no model does so by chance."
        if self._came_alone:
            return ""
        shared = self._shared_tags or set()
        alike = [peer for peer in peers if peer.row.workload in self._workloads and shared.issubset(peer.op.tags)]
        evidence = _neighbour_evidence(alike, failed_keys, self.view.traffic.since(0))
        return f"{evidence}: a model cannot see its neighbours." if evidence else ""

    def _peers(self, failed_keys: set[str]) -> list[SentOp]:
        """The recent requests that could have shown it."""
        peers = []
        for request in self.view.traffic.ended:
            row, promises = request.row, promises_of(request.op)
            could_show = row.key in failed_keys or (row.outcome == "completed" and row.tokens >= BANGS)
            # Past its own end, or under a bias, a model may write anything.
            if could_show and not (row.probe or promises.ignore_eos or promises.logit_bias):
                peers.append(request)
        return peers

    def _by_kind(self, peers: list[SentOp]) -> dict[tuple[str, bool], list[SentOp]]:
        """The requests by what they share and by whether the user wrote them."""
        profile, kinds = self.view.profile, defaultdict[tuple[str, bool], list[SentOp]](list)
        users = {workload.name for workload in profile.workloads if workload.kind == "custom"}
        users |= {step.workload or script.name for script in profile.scripts for step in script.steps}
        for request in peers:
            row = request.row
            for kind in (f"of {row.workload}", *(f"with {tag}" for tag in request.op.tags)):
                kinds[kind, row.workload in users].append(request)
        return kinds


def _has_a_run(symptoms: Iterable[Symptom]) -> bool:
    return any((symptom.code, symptom.cause) == _KEY for symptom in symptoms)


def _evidence(requests: list[SentOp], failed_keys: set[str], *, is_users: bool) -> str:
    """Words for the least prompt length from which most of these requests failed; empty if there is none."""
    outcomes = [(request.prompt_tokens, request.row.key in failed_keys) for request in requests]
    for least in sorted({tokens for tokens, has_failed in outcomes if has_failed}):
        longer = [has_failed for tokens, has_failed in outcomes if tokens >= least]
        shorter = [has_failed for tokens, has_failed in outcomes if tokens < least]
        if is_users and (least < _LONG_PROMPT_TOKENS or len(shorter) < LEAST_COUNT or any(shorter)):
            return ""
        if sum(longer) >= LEAST_COUNT and 2 * sum(longer) > len(longer):
            return f"{sum(longer)} of the {len(longer)} with {least:,} prompt tokens or more turned into `!`"
    return ""


def _neighbour_evidence(peers: list[SentOp], failed_keys: set[str], traffic: list[SentOp]) -> str:
    """Words for an ingredient beside which all the failures came; empty if chance may explain each such one."""
    by_tag: dict[str, list[SentOp]] = defaultdict(list)
    for request in traffic:
        for tag in request.op.tags:
            by_tag[tag].append(request)
    for tag, neighbours in by_tag.items():
        without = [request for request in peers if tag not in request.op.tags]
        # The requests of one group share their prompt, so a model's habit would show in all of them.
        groups = {request.row.group for request in without}
        failed = {request.row.group for request in without if request.row.key in failed_keys}
        beside = {request.row.group for request in _overlapping(without, neighbours)}
        if len(failed) < LEAST_COUNT or not failed <= beside:
            continue
        if chance_of_split(len(failed), 0, len(beside) / len(groups)) <= _CHANCE / len(by_tag):
            return (
                f"{len(failed)} of {len(beside)} such requests beside one with {tag} turned into `!`, "
                f"and none of the other {len(groups) - len(beside)}"
            )
    return ""


def _overlapping(requests: list[SentOp], neighbours: list[SentOp]) -> list[SentOp]:
    """The requests that were open while any of the neighbours was."""
    spans = sorted((neighbour.row.sent, neighbour.row.end or inf) for neighbour in neighbours)
    starts, latest_ends = [start for start, _ in spans], list(accumulate((end for _, end in spans), max))
    overlapping = []
    for request in requests:
        begun = bisect_left(starts, request.row.end or inf)
        if begun and latest_ends[begun - 1] > request.row.sent:
            overlapping.append(request)
    return overlapping
