import re
from pathlib import Path

import pytest
from traffic.test_groups import firsts

from loadchaos import apis
from loadchaos.traffic.features import FEATURES
from loadchaos.traffic.ingredients import INGREDIENTS

CHAT = {"messages": [{"role": "user", "name": "Ann", "content": "Hi"}], "max_completion_tokens": 9, "top_k": 3}


def custom(body, ingredient):
    return firsts({"kind": "custom", "body": body, "ingredients": {ingredient: 1}}, count=1)[0]


def test_the_manual_has_a_row_for_each_ingredient():
    page = (Path(__file__).parents[2] / "docs" / "hunting.md").read_text(encoding="utf-8")
    table = page.partition("| Ingredient | Family |")[2].partition("\n\n")[0]
    rows = [f"| `{name}` | {each.family} | {each.description} |" for name, each in INGREDIENTS.items()]
    assert re.findall(r"^\| `.*", table, re.MULTILINE) == rows


def test_entries_name_only_what_exists():
    for each in INGREDIENTS.values():
        assert set(each.needs) <= set(FEATURES)
        assert set(each.brings) <= set(INGREDIENTS)


def test_an_ingredient_changes_only_its_part_of_a_users_body():
    assert custom(CHAT, "one-token").body == {"messages": CHAT["messages"], "max_tokens": 1, "top_k": 3, "model": "m"}
    assert apis.promises_of(custom(CHAT, "no-limit")).max_tokens is None
    (message,) = custom(CHAT, "long-prompt").body["messages"]
    assert message["name"] == "Ann" and message["content"].startswith("Hi\nMore notes: ")
    assert CHAT["messages"] == [{"role": "user", "name": "Ann", "content": "Hi"}]


def test_logprobs_beside_tools_may_be_refused():
    (op,) = firsts({"kind": "tools", "ingredients": {"logprobs": 1}}, count=1)
    assert (op.expect.may_refuse, custom(CHAT, "logprobs").expect.may_refuse) == ("any", "")


def test_a_users_completion_stays_one():
    op = custom({"prompt": "Once"}, "logprobs")
    assert (op.api, op.body) == ("completions", {"prompt": "Once", "logprobs": 1, "model": "m"})


def test_a_prompt_with_an_image_can_be_overlong():
    (op,) = firsts({"ingredients": {"image": 1, "overlong": 1}}, count=1)
    assert op.expect.invalid and apis.prompt_tokens(op) > 4096


@pytest.mark.parametrize(("name", "refusal"), [("context-edge", "too-long"), ("same-id", "any"), ("seed", "")])
def test_which_refusals_are_allowed(name, refusal):
    assert custom(CHAT, name).expect.may_refuse == refusal
