"""Bodies and plans on each API."""

import pytest
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis import parts
from loadchaos.campaigns.preview import willing_server
from loadchaos.data.baseline import Baseline, Dialect, Feature
from loadchaos.data.exchange import Call, Choice, Exchange, Reply, Row
from loadchaos.data.op import Op
from loadchaos.profile.load import load_profile
from loadchaos.traffic import fit, hunt, past_turns
from loadchaos.traffic.groups import chained, group
from loadchaos.traffic.recipe import first_recipe

SERVER = willing_server("m", 4096)
NEW = ["messages", "responses"]


def profile_of(*workloads):
    return load_profile({"seed": 1, "workloads": list(workloads), "chaos": {"cancel": 0}}, need_url=False).profile


def groups(workload, baseline=SERVER, count=30):
    recipe = first_recipe(profile_of(workload), baseline)
    return [group(recipe, index) for index in range(count)]


def essence(op):
    promised = apis.promises_of(op)
    tools = [(tool.name, tool.parameters, tool.strict) for tool in promised.tools]
    asked = promised.max_tokens, promised.streamed, promised.schema, promised.tool_choice, promised.named_tool
    return [text for text in apis.texts_of(op) if text], tools, asked, promised.stops


@pytest.mark.parametrize("api", NEW)
@pytest.mark.parametrize("kind", [{"kind": "tools"}, {"kind": "structured", "formats": "json_schema"}, {"turns": 3}])
def test_one_seed_asks_the_same_through_each_api(api, kind):
    kind |= {"ingredients": {"shared-prefix": 0.5, "stop-string": 0.3}}
    for (ours, *_), (chat, *_) in zip(groups(kind | {"api": api}), groups(kind), strict=True):
        assert ours.api == api and api in ours.tags
        assert essence(ours) == essence(chat) == essence(apis.converted(chat, api))
        assert apis.map_texts(ours, str) == ours


@pytest.mark.parametrize("api", NEW)
def test_a_next_turn_returns_each_call_and_shrinks_with_its_result(api):
    calls = [Call("c1", "look", '{"a": 1}'), Call("c2", "look", "{}")]
    op = past_turns.next_turn(groups({"api": api})[0][0], Choice(calls=calls), Baseline())
    assert str(op.body).count("'c1'") == str(op.body).count("'c2'") == 2
    runs = parts.list_items(op, apis.APIS[api].input_field).items
    assert apis.turns_of(op)[-1].role == "tool" and len(runs[-1]) > 1


@pytest.mark.parametrize("api", [*NEW, "embeddings"])
def test_anonymizing_leaves_no_text_of_the_user(api):
    secret = [{"role": "system", "content": "secret"}, {"role": "user", "content": "secret"}]
    op = apis.converted(Op({"messages": secret}), api)
    if api in NEW:
        thinker = Baseline(api=api, dialects={api: Dialect(reasoning_field=apis.APIS[api].reasoning_fields[0])})
        op = past_turns.next_turn(op, Choice("secret", "secret", [Call("c", "f", '{"a": "secret"}')]), thinker)
    assert "secret" not in str(apis.anonymized(op, lambda text: "x", "").body)


def test_the_key_goes_in_the_header_that_the_api_names():
    assert apis.headers_for("messages", {"Authorization": "Bearer k"})["x-api-key"] == "k"
    assert "anthropic-version" not in apis.headers_for("messages", {"Anthropic-Version": "1"})


def test_only_a_chain_is_stored():
    assert {op.body["store"] for ops in groups({"api": "responses"}) for op in ops} == {False}
    first, second, third = groups({"ingredients": {"chain": 1}})[0]
    assert [(op.body["store"], op.continues) for op in (first, second, third)] == [(1, ""), (1, "a"), (0, "b")]
    before = Exchange(first, Row("k", 1, "w", 0, 0, outcome="completed"), Reply("r1"))
    assert chained(second, before).body["previous_response_id"] == "r1"
    assert chained(second, None).continues == ""


def test_a_request_moves_only_with_what_the_other_api_was_seen_to_take():
    features = {name: each for name, each in SERVER.features.items() if name != "stop on messages"}
    server = replace(SERVER, features=features | {"tool_named on messages": Feature("refused")})
    shares = {"messages": 1, "stop-string": 1, "n": 1}
    ops = [ops[0] for ops in groups({"ingredients": shares}, server)]
    assert all(op.api == "messages" and {"stop-string", "n"}.isdisjoint(op.tags) for op in ops)
    named = groups({"kind": "tools", "tool_choice": "named", "ingredients": shares}, server)
    assert {ops[0].api for ops in named} == {"chat"}


def test_a_bare_conversation_from_a_file_suits_any_api(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("Hello\n")
    for api in (*NEW, "embeddings"):
        op = groups({"kind": "custom", "file": str(path), "api": api})[0][0]
        assert (op.api, apis.texts_of(op)) == (api, ["Hello"])
        assert ("max_tokens" in op.body) == (api == "messages")


def test_a_workload_on_a_missing_api_is_left_out_with_the_reason():
    server = Baseline(features={"messages": Feature("absent", "/v1/messages is not served")})
    kept, lines = fit.fit_workloads(profile_of({"api": "messages"}, {"kind": "chat"}), server)
    assert [each.api for each in kept] == ["chat"]
    assert lines == ["the Messages API: /v1/messages is not served; the server has `api`: chat"]


@pytest.mark.parametrize("only", ["messages", "embeddings"])
def test_a_hunt_keeps_to_the_one_api_that_a_server_has(only):
    features = {name: each for name, each in SERVER.features.items() if name not in (*apis.APIS, "chains")}
    absent = {api: Feature("absent", "404") for api in (*apis.APIS, "chains")}
    server = replace(SERVER, api=only, features=features | absent | {only: Feature("enforced")})
    profile = load_profile("hunt", need_url=False).profile
    usable, _ = hunt.available(profile, server, 10)
    hunter = hunt.Hunter(first_recipe(profile, server), profile, usable, hunt.Coverage(), 10)
    recipes = [hunter.next(scope, 600) for scope in range(1, 9)]
    assert {op.api for recipe in recipes for index in range(6) for op in group(recipe, index)} == {only}


def test_a_hunt_embeds_with_the_model_that_can():
    embeds = Baseline("bge", api="embeddings", features={"embeddings": Feature("enforced")})
    server = replace(SERVER, features=SERVER.features | {"embeddings": Feature("absent")}, others={"bge": embeds})
    assert "embeddings" in hunt.available(load_profile("hunt", need_url=False).profile, server, 10)[0]
    assert {ops[0].body["model"] for ops in groups({"kind": "embeddings"}, server)} == {"bge"}
