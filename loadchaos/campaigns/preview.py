"""The first requests of a profile, planned without a server."""

from loadchaos.apis import constraints
from loadchaos.campaigns.exchanges import plan_group
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.op import Op
from loadchaos.data.profile import Profile
from loadchaos.gateway import plan
from loadchaos.traffic import hunt, known
from loadchaos.traffic.features import FEATURES
from loadchaos.traffic.groups import scripted
from loadchaos.traffic.ingredients import MOVES
from loadchaos.traffic.per_api import qualified
from loadchaos.traffic.recipe import first_recipe


def willing_server(model: str, context: int) -> Baseline:
    """A server that enforces every feature."""
    return Baseline(
        model=model,
        context=context,
        features=dict.fromkeys(
            [*FEATURES, *(qualified(name, api) for api in MOVES for name in FEATURES)], Feature("enforced")
        ),
        forced_token=known.FORCED_TOKENS[0],
        constraint_style=constraints.STYLES[0],
    )


def preview(profile: Profile, groups: int) -> list[Op]:
    baseline = willing_server(profile.target.model or "MODEL", profile.target.context)
    recipe = first_recipe(profile, baseline)
    if profile.mode == "hunt":
        round_s = hunt.round_seconds(baseline, profile.load.duration or 600)
        usable, _ = hunt.available(profile, baseline, round_s)
        recipe = hunt.Hunter(recipe, profile, usable, hunt.Coverage(), round_s).next(1, round_s)
    elif profile.mode == "gateway":
        recipe = plan.recipe_of(recipe, plan.mix(profile, baseline, 1), 1)
    ops = [op for script in recipe.scripts for op in scripted(recipe, script)]
    return ops + [
        op
        for index in range(groups if recipe.workloads and (recipe.sweep or profile.mode != "gateway") else 0)
        for op in plan_group(recipe, index)
    ]
