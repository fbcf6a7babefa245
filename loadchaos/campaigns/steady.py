"""A run of the profile's own load: its workloads, or else its scripts."""

from msgspec.structs import replace

from loadchaos.campaigns.campaign import Campaign
from loadchaos.campaigns.memory import explain_memory


async def run(campaign: Campaign) -> None:
    has_workloads = bool(campaign.recipe.workloads)
    await campaign.prepare_witnesses(has_load=has_workloads)
    campaign.require_load()
    if has_workloads:
        await campaign.play_the_load()
    else:
        await _play_scripts(campaign)
    await explain_memory(campaign, campaign.recipe)


async def _play_scripts(campaign: Campaign) -> None:
    """Each repeat is a round, so that damage is pinned to it. With a duration or a count, they go round again."""
    load = campaign.profile.load
    while True:
        for script in campaign.recipe.scripts:
            once = replace(campaign.recipe, kind="script", label=script.name, scripts=[replace(script, repeat=1)])
            for _ in range(script.repeat):
                played = await campaign.play(once)
                if played.outage or campaign.seconds_left <= 0:
                    break
            if not campaign.alive:
                return
        if not (load.duration or load.requests) or not campaign.goes_on():
            return
