"""Do the user's own fields, such as `reasoning_effort`, make the model think, or think for longer?

A model that thinks needs room, counts its tokens in other ways, and may refuse settings that it otherwise takes. So the
fields under which it thinks longest go into every later request of the baseline through that API.
"""

from loadchaos.baseline import dialect
from loadchaos.baseline.learner import Learner
from loadchaos.baseline.reasoning import PUZZLE, affordable_limit, has_thought, reply_tokens
from loadchaos.data.exchange import Exchange, answered
from loadchaos.data.units import Json
from loadchaos.traffic.fit import reasoning_switches
from loadchaos.traffic.known import encoded, question

_MOST_SWITCHES = 4
"""Each costs a reply of the model at its most thoughtful."""


async def learn_switch(learner: Learner, deadline: float) -> bool:
    """Returns whether the baseline's requests have a switch from now on."""
    profile, api = learner.target.profile, learner.baseline.api
    switches = reasoning_switches(profile, learner.model, learner.target.baseline.model, api)[:_MOST_SWITCHES]
    if not (switches and profile.probes):
        return False
    limit = affordable_limit(learner, deadline)
    plain = await _ask_puzzle(learner, limit)
    best_switch: Json = {}
    best_reply = plain
    for switch in switches:
        _use(learner, switch)
        reply = await _ask_puzzle(learner, limit)
        if reply.reply.error and await dialect.find_a_way_in(learner):
            reply = await _ask_puzzle(learner, limit)
        if answered(reply) and _may_have_thought(reply) and _effort(reply) >= _effort(best_reply):
            best_switch, best_reply = switch, reply
    _use(learner, best_switch)
    thinks_unasked = _may_have_thought(plain) or learner.baseline.enforces("reasoning")
    if best_switch and not thinks_unasked:
        learner.learn("thinks-when-asked")
    return bool(best_switch)


async def _ask_puzzle(learner: Learner, limit: int) -> Exchange:
    return await learner.ask(encoded(question(learner.baseline, PUZZLE, 0), max_tokens=limit))


def _may_have_thought(exchange: Exchange) -> bool:
    """A reply that was cut may be reasoning whose closing tag was still to come."""
    return has_thought(exchange) or exchange.reply.first.finish != "stop"


def _effort(exchange: Exchange) -> tuple[bool, int]:
    return has_thought(exchange), reply_tokens(exchange)


def _use(learner: Learner, switch: Json) -> None:
    baseline = learner.baseline
    learner.learn(reasoning_switches=baseline.reasoning_switches | {baseline.api: switch})
