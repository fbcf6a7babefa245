"""What is planned for a model that asks things of its requests."""

import pytest
from msgspec.structs import replace
from traffic.test_sessions import played
from traffic.test_sessions import recipe_of as session_recipe

from loadchaos import apis
from loadchaos.data.baseline import Baseline, Dialect
from loadchaos.data.exchange import Call, Choice
from loadchaos.profile.load import load_profile
from loadchaos.traffic import past_turns
from loadchaos.traffic.common import common
from loadchaos.traffic.groups import group, scripted
from loadchaos.traffic.recipe import first_recipe

STRICT = Baseline("m", context=4096, dialects={"chat": Dialect({"temperature": "refused"}, least_limit=16)})
ASK = {"messages": [{"role": "user", "content": "Hello"}]}


def recipe_of(baseline, **profile):
    return first_recipe(load_profile({"seed": 1, **profile}, need_url=False).profile, baseline)


def bodies(baseline, workload):
    recipe = recipe_of(baseline, workloads=[workload])
    return [op.body for index in range(20) for op in group(recipe, index)]


def thinker(api):
    return Baseline(
        "m", context=8192, api=api, dialects={api: Dialect(reasoning_field=apis.APIS[api].reasoning_fields[0])}
    )


def test_our_own_requests_keep_to_the_dialect():
    sent = bodies(STRICT, {"max_tokens": 4, "ingredients": {"twin": 1}})
    assert {(body.get("temperature"), body["max_tokens"]) for body in sent} == {(None, 16)}


def test_what_the_user_wrote_is_sent_as_it_is():
    own = ASK | {"temperature": 0.3, "max_tokens": 4}
    sent = bodies(STRICT, {"kind": "custom", "body": own, "ingredients": {"twin": 1}})
    recipe = recipe_of(STRICT, scripts=[{"steps": [{"body": own}]}])
    sent += [op.body for op in scripted(recipe, recipe.scripts[0])]
    assert {(body["temperature"], body["max_tokens"]) for body in sent} == {(0.3, 4)}
    assert {body["temperature"] for body in bodies(STRICT, {"extra": {"temperature": 0.3}})} == {0.3}


def test_a_value_that_is_wrong_on_purpose_stays_wrong():
    assert -1 in [body.get("temperature") for body in bodies(STRICT, {"ingredients": {"bad-values": 1}})]


def test_two_servers_get_what_both_take():
    assert common(Baseline("m"), STRICT).dialect == STRICT.dialect


@pytest.mark.parametrize(
    ("api", "carried"),
    [
        ("chat", "'reasoning_content': 'Because.'"),
        ("messages", "'content': [{'type': 'thinking', 'thinking': 'Because.', 'signature': ''}, {'type': 'tool_use'"),
        (
            "responses",
            "'summary': [], 'content': [{'type': 'reasoning_text', 'text': 'Because.'}]}, {'type': 'function_call'",
        ),
    ],
)
def test_real_and_made_up_turns_carry_reasoning_on_each_api(api, carried):
    recipe = recipe_of(thinker(api), workloads=[{"kind": "tools", "api": api}])
    ops = [group(recipe, index)[0] for index in range(10)]
    with_history = [op for op in ops if "call00001" in str(op.body)]
    assert with_history and all(str(op.body).count(past_turns.MADE_UP_REASONING) == 2 for op in with_history)
    choice = Choice(reasoning="Because.", calls=[Call("c", "f", "{}")])
    assert carried in str(past_turns.next_turn(ops[0], choice, thinker(api)).body)


def test_a_session_expects_no_cache_hit_where_a_template_may_drop_its_reasoning():
    choice = Choice("Let me see.", reasoning="Because.", finish="stop")
    exchanges = played(
        session_recipe(thinker("chat"), turns=(20, 20), result_tokens=(8, 8), branch=0, edit=0), 0, choice
    )
    roles = {
        tuple(message["role"] for message in exchange.op.body["messages"][-3::2]): bool(exchange.op.extends)
        for exchange in exchanges[1:]
    }
    assert (roles["tool", "tool"], roles["user", "tool"], roles["tool", "user"]) == (True, True, False)
    said = [message for message in exchanges[-1].op.body["messages"] if message["role"] == "assistant"]
    assert {message["reasoning_content"] for message in said} == {"Because."}


@pytest.mark.parametrize(
    ("own", "made_up"),
    [("functions.look:7", "functions.find:2"), ("look_0", "find_2"), ("call_9f3a77", "call00003"), ("", "call00003")],
)
def test_a_made_up_id_has_the_form_of_the_servers_own(own, made_up):
    baseline = replace(STRICT, call_id_form=past_turns.id_form(Call(own, "look", "{}")))
    assert past_turns.made_up_call(baseline, "find", "{}", 3).id == made_up
