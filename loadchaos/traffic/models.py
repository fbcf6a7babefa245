"""Which model a request goes to."""

from loadchaos import apis
from loadchaos.data.baseline import Baseline
from loadchaos.data.op import Op
from loadchaos.data.profile import Profile
from loadchaos.data.units import Json
from loadchaos.traffic.draft import custom_bodies

_SAMPLED_BODIES = 200
_PICK_AN_ADAPTER = {"other-model", "across-adapters"}


def listed_model(body: Json, baseline: Baseline) -> str:
    """The model that a body names, if the server lists it."""
    return model if (model := _model_of(body)) in baseline.models else ""


def without_unproven_adapters(ingredients: set[str], op: Op, baseline: Baseline) -> set[str]:
    """An ingredient that picks an adapter has acted only if that adapter was seen to change a reply."""
    if not baseline.adapters or ingredients.isdisjoint(_PICK_AN_ADAPTER):
        return ingredients
    model = apis.promises_of(op).model
    if model in baseline.others or baseline.lora_ids:
        return ingredients
    is_unproven = model in baseline.adapters and model not in baseline.adapter_names
    return ingredients - _PICK_AN_ADAPTER if is_unproven or not baseline.adapter_names else ingredients


def models_notes(profile: Profile, baseline: Baseline) -> list[str]:
    """What to tell the user if requests go to other models than they name, or than the target's."""
    named: set[str] = set()
    for workload in profile.workloads:
        if workload.kind == "custom" and not (workload.model or profile.target.model):
            bodies = custom_bodies(workload)
            named.update(_model_of(bodies[at]) for at in range(0, len(bodies), len(bodies) // _SAMPLED_BODIES + 1))
    others = sorted(named - {"", baseline.model})
    notes = [
        f"The server applies the adapter {listed} only under the name {name}, so loadchaos asks for it that way."
        for listed, name in baseline.adapter_names.items()
        if name != listed
    ]
    if kept := ", ".join(name for name in others if name in baseline.models):
        notes.append(f"Custom requests keep the model that they name ({kept}). Set --model to send all to one model.")
    if replaced := ", ".join(name for name in others if name not in baseline.models):
        notes.append(f"The server does not list {replaced}, so those requests go to {baseline.model}.")
    return notes


def _model_of(body: Json) -> str:
    return apis.promises_of(Op(body, api=apis.api_of(body) or apis.DEFAULT)).model
