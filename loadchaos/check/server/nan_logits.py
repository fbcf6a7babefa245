"""Runs of `!` that one kind of request gets most of the time.

NaN logits often come from the request alone, as when a long prompt overflows. They then recur with no other load, and
so pass the controls. But a model writes such a run only now and then, whatever it is asked. So the other requests are
the control here: it is an error if most replies past some prompt length, or with some ingredient, show it.
"""

from collections import defaultdict

from loadchaos.apis import promises_of
from loadchaos.check.reply.text import BANGS, NAN_LIKE
from loadchaos.check.server.controls import LEAST_COUNT
from loadchaos.check.server.state import ServerCheck, State
from loadchaos.data import events
from loadchaos.data.events import Event
from loadchaos.data.finding import SentOp

_LONG_PROMPT_TOKENS = 1024
"""A user's prompts may ask for such a run. Their length is taken to be the cause only from here on."""
_BYTES_PER_TOKEN = 4


class NanLogits(ServerCheck):
    reads = (events.Measured, events.LoadEnded, events.LoadCleared)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._count_at_last_look = 0

    def take(self, event: Event) -> None:
        case = self.state.ledger.cases.get(("degenerate", NAN_LIKE))
        if case is None or case.severity == "error" or case.finding.count == self._count_at_last_look:
            return
        self._count_at_last_look, failed_keys = case.finding.count, set(case.keys)
        for (kind, is_users), requests in self._by_kind(failed_keys).items():
            if evidence := _evidence(requests, failed_keys, is_users=is_users):
                self.state.ledger.rule(
                    case, "error", f"Of the requests {kind}, {evidence}: no model does so by chance."
                )
                return

    def _by_kind(self, failed_keys: set[str]) -> dict[tuple[str, bool], list[SentOp]]:
        """The recent requests that could have shown it, by what they share and by whether the user wrote them."""
        profile, kinds = self.state.profile, defaultdict[tuple[str, bool], list[SentOp]](list)
        users = {workload.name for workload in profile.workloads if workload.kind == "custom"}
        users |= {step.workload or script.name for script in profile.scripts for step in script.steps}
        for request in self.state.traffic.ended:
            row, promises = request.row, promises_of(request.op)
            could_show = row.key in failed_keys or (row.outcome == "completed" and row.tokens >= BANGS)
            # Past its own end, or under a bias, a model may write anything.
            if not could_show or row.probe or promises.ignore_eos or promises.logit_bias:
                continue
            for kind in (f"of {row.workload}", *(f"with {tag}" for tag in request.op.tags)):
                kinds[kind, row.workload in users].append(request)
        return kinds


def _prompt_tokens(request: SentOp) -> int:
    return request.row.prompt_tokens or request.size // _BYTES_PER_TOKEN


def _evidence(requests: list[SentOp], failed_keys: set[str], *, is_users: bool) -> str:
    """Words for the least prompt length from which most of these requests failed; empty if there is none."""
    outcomes = [(_prompt_tokens(request), request.row.key in failed_keys) for request in requests]
    for least in sorted({tokens for tokens, has_failed in outcomes if has_failed}):
        longer = [has_failed for tokens, has_failed in outcomes if tokens >= least]
        shorter = [has_failed for tokens, has_failed in outcomes if tokens < least]
        if is_users and (least < _LONG_PROMPT_TOKENS or len(shorter) < LEAST_COUNT or any(shorter)):
            return ""
        if sum(longer) >= LEAST_COUNT and 2 * sum(longer) > len(longer):
            return f"{sum(longer)} of the {len(longer)} with {least:,} prompt tokens or more turned into `!`"
    return ""
