"""Which model a user's own request goes to."""

from loadchaos import apis
from loadchaos.data.baseline import Baseline
from loadchaos.data.op import Op
from loadchaos.data.profile import Profile
from loadchaos.data.units import Json
from loadchaos.plan.draft import custom_bodies

_SAMPLED_BODIES = 200


def listed_model(body: Json, baseline: Baseline) -> str:
    """The model that a body names, if the server lists it."""
    return model if (model := _model_of(body)) in baseline.models else ""


def models_notes(profile: Profile, baseline: Baseline) -> list[str]:
    """What to tell the user if custom bodies name other models than the target's."""
    named: set[str] = set()
    for workload in profile.workloads:
        if workload.kind == "custom" and not (workload.model or profile.target.model):
            bodies = custom_bodies(workload)
            named.update(_model_of(bodies[at]) for at in range(0, len(bodies), len(bodies) // _SAMPLED_BODIES + 1))
    others = sorted(named - {"", baseline.model})
    notes = []
    if kept := ", ".join(name for name in others if name in baseline.models):
        notes.append(f"Custom requests keep the model that they name ({kept}). Set --model to send all to one model.")
    if replaced := ", ".join(name for name in others if name not in baseline.models):
        notes.append(f"The server does not list {replaced}, so those requests go to {baseline.model}.")
    return notes


def _model_of(body: Json) -> str:
    return apis.promises_of(Op(body, api=apis.api_of(body) or apis.DEFAULT)).model
