"""How one request is planned and its reply judged: for a model, or for a gateway with a scripted answer behind it.

The workers import this too, so it names nothing that only the supervisor needs.
"""

from loadchaos.checks.reply import verdict as of_a_model
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import Judgement
from loadchaos.data.op import Op
from loadchaos.gateway import plan
from loadchaos.gateway import verdict as of_a_gateway
from loadchaos.traffic import groups
from loadchaos.traffic.recipe import Recipe


def plan_group(recipe: Recipe, index: int) -> list[Op]:
    if recipe.sweep:
        return [plan.op(recipe, index)]
    return groups.group(recipe, index)


def judge_reply(exchange: Exchange, baseline: Baseline, twin: Exchange | None = None) -> Judgement:
    if exchange.op.upstream:
        return of_a_gateway.judge(exchange, exchange.op.upstream)
    return of_a_model.judge(exchange, baseline, twin)
