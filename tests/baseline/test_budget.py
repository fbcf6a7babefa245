from math import inf

import pytest

from loadchaos.checks.budget import IdleBudget


def test_routine_time_comes_as_the_hunt_goes_on_and_a_likely_error_may_overdraw():
    clock = [0]
    budget = IdleBudget(lambda: clock[0], 1000)
    with budget.spending():
        clock[0] = 50
        assert budget.routine_s < 0 < budget.urgent_s
    clock[0] = 1000
    assert (budget.routine_s, budget.urgent_s) == (pytest.approx(30), pytest.approx(70))


def test_without_a_duration_there_is_no_limit():
    budget = IdleBudget(lambda: 5)
    assert budget.routine_s == budget.urgent_s == budget.run_left_s == inf
