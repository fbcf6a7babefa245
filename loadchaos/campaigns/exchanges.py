"""How one request is planned and its reply judged: for a model, or for a gateway with a scripted answer behind it.

Every worker imports this, and pays for each module in memory. So the gateway's are imported only when they are needed.
"""

from loadchaos.checks.reply import verdict as of_a_model
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import Judgement
from loadchaos.data.op import Op
from loadchaos.traffic import groups
from loadchaos.traffic.recipe import Recipe


def plan_group(recipe: Recipe, index: int) -> list[Op]:
    if recipe.sweep:
        from loadchaos.gateway import plan

        return [plan.op(recipe, index)]
    return groups.group(recipe, index)


def judge_reply(exchange: Exchange, baseline: Baseline, twin: Exchange | None = None) -> Judgement:
    if exchange.op.upstream:
        from loadchaos.gateway import verdict as of_a_gateway

        return of_a_gateway.judge(exchange, exchange.op.upstream)
    return of_a_model.judge(exchange, baseline, twin)
