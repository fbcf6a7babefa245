"""The last rounds of a run whose server has kept growing: they tell a leak from a cache that fills."""

from loadchaos.campaigns.campaign import Campaign
from loadchaos.data.questions import IsItALeak
from loadchaos.traffic import repeats
from loadchaos.traffic.recipe import Recipe


async def explain_memory(campaign: Campaign, load: Recipe) -> None:
    """If memory has kept growing, see whether it goes on under requests of this load that the server has seen."""
    question = campaign.judge.open_question(IsItALeak)
    if question is None:
        return
    recipe = repeats.recipe(load, campaign.rounds.figures.total.sent, question.bytes_per_request)
    for _ in range(repeats.ROUNDS):
        left = campaign.requests_left
        if not campaign.alive or (left is not None and left < (recipe.load.requests or 0)):
            return
        await campaign.play(recipe)
