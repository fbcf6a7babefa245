"""When the trials' loop stops."""

import pytest
import trio

from loadchaos.checks.repeats import send_in_turn


@pytest.mark.parametrize(
    ("items", "rule", "sent"),
    [
        ("ab", {"most": 5}, "ABABA"),
        ("", {"most": None}, ""),
        ("ab", {"most": None, "goes_on": lambda sent: sent < 3}, "ABA"),
        ("ab", {"most": 5, "goes_on": lambda sent: False}, ""),
        ("ab", {"most": 5, "least": 3, "goes_on": lambda sent: False}, "ABA"),
        ("ab", {"most": 2, "least": 3}, "AB"),
        ("abc", {"most": 5, "least": 3, "settles": lambda result: result == "B"}, "AB"),
    ],
)
def test_it_takes_turns_until_its_rule_stops_it(items, rule, sent):
    async def send(item):
        return item.upper()

    assert "".join(trio.run(lambda: send_in_turn(send, items, **rule))) == sent
