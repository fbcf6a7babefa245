"""The ingredients that get a round of their own. traffic/deep_rounds.py sizes those rounds."""

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.data.op import Cue, Op
from loadchaos.traffic import text
from loadchaos.traffic.draft import Draft
from loadchaos.traffic.ingredients import effects
from loadchaos.traffic.ingredients.entry import Ingredient, entry
from loadchaos.traffic.ingredients.modifiers import MODIFIERS, lengthen, unknown_context
from loadchaos.traffic.ingredients.pairs import PAIRS, Pair

LONG_REPLY_TOKENS = 1000
"""A reply that ends sooner did not test what `long-replies` is for."""
_GOLDEN_RATIO = 0.618034

SESSION = Ingredient("session", "depth", "Agents take over forty turns of calls and results on a shared prefix.")


def _ask_for_much(draft: Draft) -> None:
    language = "English" if draft.language == "english" else draft.language.capitalize()
    task = f"Begin with the ticket code, then write a novel of fifty chapters about {draft.rng.choice(text.TOPICS)}"
    draft.request.turns = [draft.prompt(f"{task}, in {language}.")]
    draft.request.max_tokens = draft.sizes.long_output


@entry(
    MODIFIERS,
    Ingredient(
        "whole-context",
        "depth",
        "The prompts' lengths are spread over the whole context.",
        obstacle=unknown_context,
    ),
)
def _whole_context(draft: Draft) -> bool:
    # The first is the longest. Steps of the golden ratio spread any number of further ones evenly.
    return lengthen(draft, int(draft.sizes.long_prompt * (1 - draft.index * _GOLDEN_RATIO % 1)))


@entry(
    MODIFIERS,
    Ingredient(
        "long-replies",
        "depth",
        "Replies of thousands of tokens, multi-byte ones too, are generated side by side.",
        acted=lambda op, row: effects.began(op, row) and row.tokens >= LONG_REPLY_TOKENS,
    ),
)
def _long_replies(draft: Draft) -> None:
    # A round has so few replies that a random share could leave out either sort.
    if draft.index % 3 == 2 and "multibyte" in draft.modifiers:
        draft.modifiers.remove("multibyte")
        draft.language, draft.notes = "english", text.filler(draft.rng, 16)
    _ask_for_much(draft)


@entry(
    MODIFIERS,
    Ingredient(
        "overfill-cache",
        "depth",
        "Long requests fit the KV cache at first, and together outgrow it.",
        obstacle=lambda baseline: (
            ""
            if baseline.kv_tokens or (baseline.slots and baseline.context)
            else "the server states neither the size of its KV cache nor its slots and context"
        ),
    ),
)
def _overfill_cache(draft: Draft) -> bool:
    _ask_for_much(draft)
    return lengthen(draft, draft.sizes.long_prompt)


@entry(
    PAIRS,
    Ingredient(
        "cancelled-prefills",
        "depth",
        "One long prompt after another is cancelled in its prefill.",
        # A reply that is not streamed gives no sign of when its prefill ended.
        acted=lambda op, row: row.left == "waiting" and effects.left(op, row),
        leaves=True,
    ),
)
def _cancelled_prefills(pair: Pair) -> list[Op]:
    rng, baseline = pair.draft.rng, pair.draft.baseline

    def cancelled(op: Op) -> Op:
        delay = rng.uniform(0.2, 0.7) * (baseline.ttft_s + apis.prompt_tokens(op) * baseline.prefill_s)
        how = "rst" if rng.random() < pair.chaos.reset else "fin"
        return replace(op, leave=Cue("sent", delay=round(delay, 4)), how=how)

    return [cancelled(pair.first), cancelled(replace(pair.another(set()), name="b", start=Cue("end", of="a")))]
