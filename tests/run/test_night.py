"""Eight hours on trio's mock clock: the real campaign over rounds that send nothing."""

from collections import Counter
from types import SimpleNamespace

import pytest
import trio

from loadchaos.check.judge import Judge
from loadchaos.data import events
from loadchaos.data.baseline import Baseline
from loadchaos.data.progress import Status
from loadchaos.data.record import Run
from loadchaos.plan import schedule
from loadchaos.profile.load import load_profile
from loadchaos.runner.campaign import Campaign
from loadchaos.runner.figures import Figures
from loadchaos.runner.idle_checks import IdleChecks
from loadchaos.runner.rounds import Played
from loadchaos.store.history import History


@pytest.mark.parametrize(("duration", "seconds"), [("8h", 8 * 3600), ("2m", 120)])
async def test_the_night_fills_its_time_with_all_three_kinds_of_round(duration, seconds, autojump_clock):
    loaded = load_profile(
        "nightly", ["probes=false"], {"target.url": "127.0.0.1:1", "load.duration": duration, "seed": 1}
    )
    history, recipes = History(Judge(loaded.profile), trio.current_time), []
    history.append(events.Learned(0, Baseline(model="m", context=4096)))

    async def play(recipe, probes_cancels):
        recipes.append(recipe)
        history.append(events.RoundBegan(history.now(), len(recipes), recipe.kind))
        await trio.sleep(schedule.duration_s(recipe.load) + 0.5)
        return Played()

    figures = Figures(Run("", "", "", 1, "", ""), history, loaded.redactor)
    target = SimpleNamespace(status=Status(), baseline=history.state.baseline)
    idle = IdleChecks(target, history, None)
    await Campaign(SimpleNamespace(history=history, figures=figures, target=target, idle=idle, play=play)).run()
    kinds = Counter(recipe.kind for recipe in recipes)
    assert history.now() == pytest.approx(seconds, rel=0.03)
    assert kinds.keys() == {"reference", "load", "hunt"}
    assert kinds["reference"] >= 12
    assert len({(r.scope, r.load.concurrency, str(r.workloads)) for r in recipes if r.kind == "reference"}) == 1
    assert len({recipe.scope for recipe in recipes if recipe.kind != "reference"}) == kinds["load"] + kinds["hunt"]
