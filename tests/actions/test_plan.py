import re
from itertools import islice, pairwise
from pathlib import Path
from statistics import mean

from loadchaos.actions.plan import BUILT_INS, plan_of
from loadchaos.actions.timetable import due_times
from loadchaos.data.action import Action, Terms


def test_the_manual_lists_every_built_in():
    page = (Path(__file__).parents[2] / "docs/actions.md").read_text()
    section = page.partition("## Built-in actions")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `([a-z-]+)` \|", section, re.MULTILINE)) == {"do", *BUILT_INS}


def test_the_profiles_terms_replace_those_of_a_built_in():
    assert plan_of(Action(do="kill")).terms == Terms(("refused", "cut"), ("cache",), 1)
    assert plan_of(Action(do="kill", allows=[], recover_within=0)).terms == Terms((), ("cache",), 0)
    assert plan_of(Action(post="/x", changes=["weights"])).terms == Terms((), ("weights",), 1)


def test_every_is_a_mean_whose_jitter_follows_the_seed():
    def times(seed, place):
        return list(islice(due_times(Action(post="/x", at=3, every=10), seed, place), 500))

    gaps = [later - earlier for earlier, later in pairwise(times(1, 0))]
    assert times(1, 0)[0] == 3
    assert 5 <= min(gaps) < 6 and 14 < max(gaps) <= 15 and 9.5 < mean(gaps) < 10.5
    assert times(2, 0) != times(1, 0) == times(1, 0) != times(1, 1)
    assert list(due_times(Action(post="/x", at=0), 1, 0)) == [0]
