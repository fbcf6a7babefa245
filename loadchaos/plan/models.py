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
    model = apis.promises_of(Op(body, api=apis.api_of(body) or apis.DEFAULT)).model
    return model if model in baseline.models else ""


def kept_models_note(profile: Profile, baseline: Baseline) -> str:
    """What to tell the user if custom bodies go to other models than the target's; else empty."""
    kept: set[str] = set()
    for workload in profile.workloads:
        if workload.kind == "custom" and not (workload.model or profile.target.model):
            bodies = custom_bodies(workload)
            sampled = range(0, len(bodies), len(bodies) // _SAMPLED_BODIES + 1)
            kept.update(listed_model(bodies[index], baseline) for index in sampled)
    names = ", ".join(sorted(kept - {"", baseline.model}))
    return names and f"Custom requests keep the model that they name ({names}). Set --model to send all to one model."
