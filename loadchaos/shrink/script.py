"""A finding's recorded traffic as the steps of a script."""

from collections.abc import Sequence

from msgspec.structs import replace

from loadchaos.data.finding import Finding, Visit
from loadchaos.data.op import Cue, Op

_MEANINGFUL_TAGS = ("context-edge", "same-id")
"""These tell the checks that a refusal is allowed."""
_UNBOUNDED_LINGERS_S = 5.0


def steps_of(finding: Finding, model: str) -> list[Op]:
    """Each request starts when it did, and each client leaves where it did. `model` is left to the target."""
    origin = min(visit.row.sent for visit in finding.traffic)
    names = {visit.row.key: f"r{number}" for number, visit in enumerate(finding.traffic, 1)}
    steps = []
    for visit in finding.traffic:
        op, group = visit.op, visit.row.key.removesuffix(visit.op.name)
        step = replace(
            op,
            name=names[visit.row.key],
            body={key: value for key, value in op.body.items() if (key, value) != ("model", model)},
            start=Cue(delay=round(visit.row.sent - origin, 3)),
            leave=_leave(visit, finding.at),
            follows="",
            twin=names.get(group + op.twin, "") if op.twin else "",
            tags=tuple(tag for tag in op.tags if tag in _MEANINGFUL_TAGS),
            workload="",
            sweep="",
            level=0,
        )
        steps.append(step if step.leave else staying(step))
    return steps


def _leave(visit: Visit, at: float) -> Cue | None:
    op, row = visit.op, visit.row
    stayed_s = round((row.end or at) - row.sent, 3)
    if row.left == "upload":
        return Cue("upload")
    if row.left:
        # A count of chunks carries over to a faster or slower machine; a time does not.
        return Cue("token", count=row.chunks) if row.chunks and op.read == "promptly" else Cue("sent", delay=stayed_s)
    endless = op.max_tokens is None and row.outcome != "completed"
    return Cue("sent", delay=stayed_s + _UNBOUNDED_LINGERS_S) if endless or op.read == "never" else None


def staying(step: Op) -> Op:
    return replace(step, leave=None, how="fin", read="promptly" if step.read == "never" else step.read)


def only(steps: Sequence[Op]) -> list[Op] | None:
    """These steps as a script of their own that starts at once; None if one waits for a step that is gone."""
    names = {step.name for step in steps}
    if not steps or any(cue and cue.of and cue.of not in names for step in steps for cue in (step.start, step.leave)):
        return None
    origin = min((step.start.delay for step in steps if not step.start.of), default=0)
    return [
        replace(
            step,
            start=step.start if step.start.of else Cue(delay=round(step.start.delay - origin, 3)),
            twin=step.twin if step.twin in names else "",
        )
        for step in steps
    ]


def suspects(finding: Finding) -> list[set[str]]:
    """Sets of step names to try first, smallest first: most faults need only what was there at the time."""
    names = {visit.row.key: f"r{number}" for number, visit in enumerate(finding.traffic, 1)}
    flying = {names[visit.row.key] for visit in finding.in_flight}
    cancels = [names[visit.row.key] for visit in finding.cancels_before]
    culprit = {names[key] for each in finding.examples[:1] if (key := each.exchange.row.key) in names}
    return [guess for guess in (culprit, flying | set(cancels[:1]), flying | set(cancels[:8])) if guess]


def lettered(steps: Sequence[Op]) -> list[Op]:
    """The steps named A, B, C, as a bug report would have them."""
    names = {step.name: chr(ord("A") + n) if len(steps) <= 26 else step.name for n, step in enumerate(steps)} | {"": ""}
    return [
        replace(
            step,
            name=names[step.name],
            twin=names[step.twin],
            start=replace(step.start, of=names[step.start.of]),
            leave=step.leave and replace(step.leave, of=names[step.leave.of]),
        )
        for step in steps
    ]
