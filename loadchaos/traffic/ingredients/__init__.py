"""The ingredients that requests are made of. Each is one entry in the file of its sort."""

from loadchaos.apis import APIS
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Row
from loadchaos.data.op import Op
from loadchaos.traffic.features import FEATURES
from loadchaos.traffic.ingredients.across import MOVES
from loadchaos.traffic.ingredients.clients import CLIENTS
from loadchaos.traffic.ingredients.conditions import CONDITIONS
from loadchaos.traffic.ingredients.depth import SESSION
from loadchaos.traffic.ingredients.entry import Ingredient
from loadchaos.traffic.ingredients.kinds import KINDS, TOOL_SHAPES
from loadchaos.traffic.ingredients.modifiers import MODIFIERS
from loadchaos.traffic.ingredients.pairs import PAIRS

__all__ = [
    "CLIENTS",
    "CONDITIONS",
    "INGREDIENTS",
    "KINDS",
    "MODIFIERS",
    "MOVES",
    "PAIRS",
    "TOOL_SHAPES",
    "obstacle",
    "took_effect",
]

INGREDIENTS: dict[str, Ingredient] = {
    **KINDS,
    **TOOL_SHAPES,
    **MODIFIERS,
    **CLIENTS,
    **PAIRS,
    SESSION.name: SESSION,
    **CONDITIONS,
}
WITHOUT_GENERATION = {*CLIENTS, "embeddings", "multibyte", "same-id", "retry", "not-streamed", "saturate"} - {
    "read-slowly"
}
"""These can be in a request that generates nothing."""


def took_effect(op: Op, row: Row) -> tuple[str, ...]:
    """The op's ingredients that acted in this exchange. A script's own tags are not ingredients."""
    return tuple(tag for tag in op.tags if tag in INGREDIENTS and INGREDIENTS[tag].acted(op, row))


def obstacle(name: str, baseline: Baseline, stop_token_ids: list[int]) -> str:
    """Why an ingredient cannot be used on this server; empty if it can."""
    api = APIS[baseline.api]
    if not api.generates and name not in WITHOUT_GENERATION:
        return "the model generates no text"
    if not api.lacks.isdisjoint([name, *INGREDIENTS[name].needs]):
        return f"the {api.title} API has no field for it"
    for feature in INGREDIENTS[name].needs:
        found = baseline.features.get(feature)
        # A user who names the stop tokens vouches for their effect.
        needs_effect = FEATURES[feature].needs_effect and not (feature == "stop_token_ids" and stop_token_ids)
        if found is None and needs_effect:
            return "it needs the feature probes"
        if found and (baseline.refuses(feature) or (needs_effect and found.support != "enforced")):
            return f"refused: {found.why}" if found.support == "refused" else found.why
    return INGREDIENTS[name].obstacle(baseline)
