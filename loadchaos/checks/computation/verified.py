"""How much of the load's finished output has been verified."""

from collections import Counter
from dataclasses import dataclass

from loadchaos.data.finding import SentOp
from loadchaos.data.op import Op
from loadchaos.data.verification import Comparison, Method, Mismatch, Verified

_KEPT_REQUESTS = 5000
"""A reply waits for its turn behind far fewer than these."""
_MISSED_ONCE_IN_20 = 3
"""A fault that is expected three times goes unmet once in 20."""


@dataclass(slots=True)
class Finished:
    """A request that may yet be verified. Its body is not kept."""

    request: SentOp
    tokens: int = 0
    """Those that have been verified so far."""
    met: set[str] | None = None
    """Set at its first comparison."""


class VerifiedOutput:
    def __init__(self) -> None:
        self._finished: dict[str, Finished] = {}
        self._output = self._tokens = 0
        self._replies: Counter[str] = Counter()
        self._mismatch = Mismatch()

    def end(self, request: SentOp) -> None:
        op, row = request.op, request.row
        if row.outcome != "completed" or row.status != 200:
            return
        if not row.probe:
            self._output += row.tokens
        if op.verify or row.probe:
            bare = Op({}, op.name, op.api, start=op.start, workload=op.workload, tags=op.tags, extends=op.extends)
            self._finished[row.key] = Finished(SentOp(bare, row))
            if len(self._finished) > _KEPT_REQUESTS:
                del self._finished[next(iter(self._finished))]

    def find(self, key: str) -> Finished | None:
        return self._finished.get(key)

    def count(self, finished: Finished, method: Method, comparison: Comparison) -> None:
        """A reply that is compared twice counts once, as far as the longer comparison went."""
        row = finished.request.row
        tokens = min(comparison.tokens, row.tokens)
        if row.probe or tokens <= finished.tokens:
            return
        if not finished.tokens:
            self._replies[method] += 1
        self._tokens += tokens - finished.tokens
        finished.tokens = tokens
        if comparison.mismatch:
            self._mismatch.add(comparison.mismatch)

    def verified(self) -> Verified:
        replies, mismatch = self._replies.total(), self._mismatch
        verified = Verified(replies, self._tokens, self._tokens / max(1, self._output), by_method=dict(self._replies))
        if replies >= 2 * _MISSED_ONCE_IN_20:
            verified.rules_out = replies // _MISSED_ONCE_IN_20
        if mismatch.tokens:
            verified.mean_abs_logprob_diff = mismatch.absolute / mismatch.tokens
            verified.kl_k3 = mismatch.k3 / mismatch.tokens
        return verified
