"""Marking a share of the load to be verified.

A reply can be checked if it was greedy, or if it came with logprobs. A marked request of ours is therefore made one or
both, wherever the profile has left that open. Some are greedy without logprobs, since asking for them takes a server
down other code paths than most traffic does. A user's own body is marked and not changed.
"""

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis import scoring
from loadchaos.apis.request import Request
from loadchaos.apis.sampling import NO_REPETITION_PENALTY, sampling_of
from loadchaos.data.op import Op
from loadchaos.data.verification import Marks, Means

_SAMPLED_SHARE, _WITHOUT_LOGPROBS_SHARE = 0.35, 0.25
_ALTERNATIVES = 3
_LOGPROBS = "logprobs"
"""The name of that ingredient."""


def marked(ops: list[Op], marks: Marks, draw: float, *, is_users: bool) -> list[Op]:
    """The requests of one group are changed alike, since they may be compared with each other."""
    if draw >= marks.share:
        return ops
    means = marks.means
    if not means.streams_ids and len({apis.promises_of(op).streamed for op in ops}) > 1:
        means = replace(means, id_fields={})
    result = []
    for op in ops:
        if op.expect.invalid or not apis.APIS[op.api].generates:
            result.append(op)
        else:
            checkable = op if is_users else _made_checkable(op, means, draw / marks.share)
            result.append(replace(checkable, verify=True))
    return result


def _made_checkable(op: Op, means: Means, draw: float) -> Op:
    promises, sampling = apis.promises_of(op), sampling_of(op)
    ids, changes = scoring.id_fields(op, means), Request()
    if sampling.temperature is None:
        # Greedy decoding may loop for as long as it is let, and gives every choice and every seed the same reply.
        must_sample = sampling.is_seeded or promises.choices > 1 or not promises.max_tokens
        # Where a grammar has ruled tokens out, only a greedy repeat can tell its doing from a fault.
        may_sample = bool(ids) and not sampling.is_masked and draw < _SAMPLED_SHARE
        if not (must_sample or may_sample):
            changes.temperature = 0
        elif ids:
            changes.temperature = 1  # At this one, the logprobs that servers report are those of the model.
    is_greedy = sampling.is_greedy or changes.temperature == 0
    can_do_without = is_greedy and not (ids and sampling.is_masked) and draw > 1 - _WITHOUT_LOGPROBS_SHARE
    tags = op.tags
    if not promises.logprobs and not can_do_without and scoring.takes_logprobs(op, promises, means):
        changes.logprobs, tags = _ALTERNATIVES, (*tags, _LOGPROBS)
    if means.scoring and op.api in ("chat", "completions"):
        changes.extra = {field: value for field, value in (ids | NO_REPETITION_PENALTY).items() if field not in op.body}
    return replace(apis.changed(op, changes), tags=tags)
