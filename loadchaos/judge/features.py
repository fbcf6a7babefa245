"""Which features of a request are related, in that one bug may well fail them all.

No count of failures can tell one bug that hits two kinds of request from two bugs. It takes knowledge of how servers
are built, and this table holds it. An area is a part of a server, with the features that put it to work. Features that
share an area are related. Where in doubt, the table relates them, since a false split reports one bug twice.
"""

from functools import lru_cache

from loadchaos.data.finding import API

_LOGIT_EDITS = {"logit-bias": "logit_bias", "penalties": "penalties"}
"""These are sampling options, and they also edit the logits as a grammar does."""

AREAS: dict[str, dict[str, str]] = {
    "grammar": {
        **dict.fromkeys(("json-object", "json-schema", "regex", "choice", "grammar"), "structured output"),
        **dict.fromkeys(("tool-auto", "tool-required", "tool-named"), "tools"),
        **_LOGIT_EDITS,
    },
    # An image becomes many tokens, so whatever a long prompt breaks, it may break too.
    "prefill": {
        "image": "an image",
        **dict.fromkeys(("long-prompt", "context-edge", "whole-context", "overfill-cache"), "a long prompt"),
        **dict.fromkeys(("shared-prefix", "session"), "a shared prefix"),
    },
    "sampler": {"logprobs": "logprobs", "seed": "a seed", "n": "several choices", **_LOGIT_EDITS},
    "routing": {"other-model": "another model"},
    "frontend": {API + name: f"the {name} API" for name in ("completions", "embeddings", "messages", "responses")},
}
"""For each area, the traits of the requests that use it, each with its name in a finding's cause."""
ALL = frozenset(trait for features in AREAS.values() for trait in features)


@lru_cache(maxsize=4096)
def areas_of(api: str, tags: tuple[str, ...]) -> frozenset[str]:
    traits = {API + api, *tags}
    return frozenset(area for area, features in AREAS.items() if not traits.isdisjoint(features))


def needed_traits(area: str, failures: list[tuple[frozenset[str], int]], strays: int) -> list[str]:
    """The area's commonest traits among some failures, as many as it takes for each failure to have one.

    `failures` gives sets of traits, each with how many failures had it. A further trait must add more failures than
    `strays`, the number that came with no trigger at all.
    """
    needed: list[str] = []
    while True:
        counts = {trait: sum(count for traits, count in failures if trait in traits) for trait in AREAS[area]}
        commonest = max(counts, key=lambda trait: counts[trait])
        if not counts[commonest] or (needed and counts[commonest] <= strays):
            return sorted(needed)
        needed.append(commonest)
        failures = [(traits, count) for traits, count in failures if commonest not in traits]


def in_words(area: str, traits: list[str]) -> str:
    names = dict.fromkeys(name for trait, name in AREAS[area].items() if trait in traits)
    return "with " + " or ".join(names)
