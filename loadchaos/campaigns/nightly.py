"""A night: cycles of a fixed reference load, the profile's mix and a hunt. Trends compare the references alone."""

from math import isfinite

from msgspec.structs import replace

from loadchaos.campaigns.campaign import Campaign
from loadchaos.campaigns.hunt import Hunt
from loadchaos.campaigns.memory import explain_memory
from loadchaos.data.profile import Chaos, Load, Workload
from loadchaos.data.questions import IsItALeak
from loadchaos.traffic import repeats, schedule
from loadchaos.traffic.deep_rounds import DEFAULT_S
from loadchaos.traffic.hunt import round_seconds
from loadchaos.traffic.recipe import Recipe

_LEAST_CYCLES, _MOST_CYCLES = 12, 96
"""A trend needs the first. The second gives a night of eight hours a reading every five minutes."""
_SHORTEST_CYCLE_S, _HUNT_ROUNDS_IN_A_CYCLE = 10.0, 4
_CYCLE_FOR_BOTH_S = 60.0
"""A shorter cycle has room for only one of the mix and the hunt, so they take turns."""
_OVERTIME = 0.3
"""A night may run over by this share of its duration, to get its fewest cycles."""
_REFERENCE_SHARE, _MIX_SHARE, _LEAST_SHARE = 0.25, 0.8, 0.1
"""Of a cycle, the reference takes the first. The mix takes the second of its part of the rest, which leaves time for
the probes after it. Neither the mix nor the hunt gets less than the third."""
_REFERENCE_SCOPE = 26**5
"""No other round has this scope, so none sends the reference's requests."""
_CLIENTS_FOR_A_RATE = 8
"""The reference is always a closed loop."""


async def run(campaign: Campaign) -> None:
    await campaign.prepare_witnesses()
    await _play_cycles(campaign)
    await explain_memory(campaign, campaign.recipe if campaign.recipe.workloads else _reference(campaign, 0))


async def _play_cycles(campaign: Campaign) -> None:
    seconds = campaign.seconds if isfinite(campaign.seconds) else DEFAULT_S["nightly"]
    shortest_s = max(_SHORTEST_CYCLE_S, _HUNT_ROUNDS_IN_A_CYCLE * round_seconds(campaign.baseline, seconds))
    cycle_s = seconds / min(max(seconds // shortest_s, _LEAST_CYCLES), _MOST_CYCLES)
    cycles, hunt, least_s = 0, Hunt(campaign), _LEAST_SHARE * cycle_s
    while campaign.goes_on():
        await campaign.play(_reference(campaign, cycle_s * _REFERENCE_SHARE))
        cycles += 1
        # The end of the night goes to the repeats that explain a growth of memory.
        is_late = campaign.now() - campaign.began > (1 - repeats.SHARE_OF_RUN) * seconds
        if is_late and campaign.judge.open_question(IsItALeak):
            return
        end, turns = campaign.began + cycles * cycle_s, _turns(cycle_s, cycles)
        if "mix" in turns and campaign.recipe.workloads and campaign.goes_on():
            mix_s = max(least_s, (end - campaign.now()) / len(turns) * _MIX_SHARE)
            mix = campaign.next(campaign.recipe, min(mix_s, campaign.seconds_left))
            await campaign.play(mix, probes_cancels=True)
        if "hunt" in turns:
            await hunt.play(until=max(end - least_s, campaign.now() + least_s))
        if cycles < _LEAST_CYCLES and campaign.seconds_left < cycle_s:
            campaign.seconds = min(campaign.now() - campaign.began + cycle_s, (1 + _OVERTIME) * seconds)


def _turns(cycle_s: float, cycle: int) -> tuple[str, ...]:
    if cycle_s > _CYCLE_FOR_BOTH_S:
        return "mix", "hunt"
    return ("mix",) if cycle % 2 else ("hunt",)


def _reference(campaign: Campaign, seconds: float) -> Recipe:
    """The same requests every time, streamed, and nobody leaves."""
    load = campaign.profile.load
    clients = _CLIENTS_FOR_A_RATE if schedule.is_open(load) else int(schedule.peak(load))
    workload = Workload("chat", name="reference", stream=1, max_tokens=(48, 48), prompt_tokens=(16, 16))
    if campaign.generates:
        workload = replace(workload, api=campaign.baseline.api)
    else:
        workload = replace(workload, kind="embeddings")
    return replace(
        campaign.recipe,
        scope=_REFERENCE_SCOPE,
        kind="reference",
        label="reference",
        workloads=[workload],
        scripts=[],
        load=Load(duration=seconds, concurrency=clients, requests=campaign.requests_left),
        chaos=Chaos(cancel=0),
    )
