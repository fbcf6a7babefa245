"""Eight hours on trio's mock clock: the real campaign over made-up rounds."""

from collections import Counter
from random import Random

import pytest
import trio

from loadchaos.check.server.trend import Reading
from loadchaos.data.baseline import Baseline
from loadchaos.data.record import Round
from loadchaos.plan import schedule
from loadchaos.profile.load import load_profile
from loadchaos.supervise.campaign import Campaign
from loadchaos.supervise.rounds import Played
from loadchaos.supervise.session import Session

NIGHT_S = 8 * 3600


async def night(server, duration="8h", restart_at=None, crowding=lambda share: 1):
    """`server(share)` gives the readings when that share of the night has passed."""
    loaded = load_profile("nightly", [], {"target.url": "127.0.0.1:1", "load.duration": duration, "seed": 1})
    session, recipes = Session(loaded, None, lambda progress: None, None, None), []
    session.run.baseline = Baseline(model="m", context=4096)
    session.crowding = lambda: crowding(session.now() / loaded.profile.load.duration)

    async def play(session, recipe, departures):
        now, seconds = session.now(), schedule.duration_s(recipe.load)
        share = now / loaded.profile.load.duration
        session.recorder.begin_round(Round(len(recipes) + 1, recipe.kind, recipe.label, now, now, now))
        session.recorder.pulse.readings.append(Reading(now, seconds, server(share)))
        session.restarts = int(restart_at is not None and share > restart_at)
        recipes.append(recipe)
        await trio.sleep(seconds + 0.5)
        return Played(None, recovered=False)

    await Campaign(session, play).run()
    session.ledger.refresh()
    return session, recipes


def steady(share):
    return {"throughput": 1000, "memory": 2e9}


def errors(session):
    return [(each.code, each.cause) for each in session.ledger.findings if each.severity == "error"]


@pytest.mark.parametrize(("duration", "seconds"), [("8h", NIGHT_S), ("2m", 120)])
async def test_the_night_fills_its_time_with_all_three_kinds_of_round(duration, seconds, autojump_clock):
    session, recipes = await night(steady, duration)
    kinds = Counter(recipe.kind for recipe in recipes)
    assert session.now() == pytest.approx(seconds, rel=0.03)
    assert kinds.keys() == {"reference", "load", "hunt"}
    assert kinds["reference"] >= 12
    assert len({(r.scope, r.load.concurrency, str(r.workloads)) for r in recipes if r.kind == "reference"}) == 1
    assert len({recipe.scope for recipe in recipes if recipe.kind != "reference"}) == kinds["load"] + kinds["hunt"]
    assert session.ledger.findings == []


@pytest.mark.parametrize("duration", ["8h", "2m"])
async def test_decay_and_growth_are_found_through_noise(duration, autojump_clock):
    rng = Random(1)

    def failing(share):
        noise = rng.uniform(0.97, 1.03)
        return {"throughput": 1000 * (1 - share / 2) * noise, "memory": 2e9 * (1 + share) * noise}

    session, _ = await night(failing, duration)
    assert errors(session) == [("slowdown", "throughput"), ("leak", "memory")]


@pytest.mark.parametrize("seed", range(2))
async def test_noise_warm_up_and_a_filling_cache_are_not_trends(seed, autojump_clock):
    rng = Random(seed)

    def noisy(share):
        return {
            "throughput": 1000 * rng.uniform(0.6, 1.4),
            "memory": 2e9 * (1 + min(share, 0.45)) * rng.uniform(0.98, 1.02),
        }

    session, _ = await night(noisy)
    assert errors(session) == []


async def test_a_leak_is_not_hidden_by_a_restart(autojump_clock):
    session, _ = await night(
        lambda share: {"throughput": 1000, "memory": 2e9 * (1 + 2 * (share % 0.5))}, restart_at=0.5
    )
    assert errors(session) == [("leak", "memory")]


async def test_a_machine_that_grows_crowded_excuses_a_slowdown(autojump_clock):
    session, _ = await night(lambda share: {"throughput": 1000 * (1 - share / 2)}, crowding=lambda share: 1 + 7 * share)
    assert [(each.code, each.severity) for each in session.ledger.findings] == [("slowdown", "warning")]
