"""The prefix cache in plain words."""

from loadchaos.data.text import milliseconds, percent
from loadchaos.report.summary import Cache

_SOURCES = {
    "usage": "by the replies' own counts",
    "metrics": "by the server's counters",
    "times": "estimated from first-token times, where a hit that queued looks like a miss",
}


def facts(cache: Cache) -> list[tuple[str, str]]:
    """Nothing for a run whose load shared nothing."""
    has_known_prefixes = cache.hit_ttft_ms.count or cache.miss_ttft_ms.count
    if not (has_known_prefixes or cache.load_hit_rate or (cache.cacheable_tokens and not cache.cached_tokens)):
        return []
    could = f"{cache.cacheable_tokens:,} repeated an earlier prompt, and so could have been cached"
    if cache.source is None or cache.hit_rate is None:
        return [("Cache", f"the server shows no sign of how many prompt tokens came from a prefix cache; {could}")]
    text = f"{cache.cached_tokens:,} of {cache.prompt_tokens:,} prompt tokens came from the prefix cache "
    text += f"({percent(cache.hit_rate)}, {_SOURCES[cache.source]}); {could}"
    if cache.load_hit_rate is not None and percent(cache.load_hit_rate) != percent(cache.hit_rate):
        text += f". Without loadchaos's own probes, the hit rate is {percent(cache.load_hit_rate)}"
    times = [
        f"{milliseconds(each.p50)} on {each.count:,} that {verb}"
        for verb, each in (("hit", cache.hit_ttft_ms), ("missed", cache.miss_ttft_ms))
        if each.count
    ]
    waits = "of the requests with a known prefix, the median first token took " + " and ".join(times)
    return [("Cache", text), ("Cache hits", waits if times else "")]
