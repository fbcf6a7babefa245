"""How many tokens the witnesses have taken, and whether the load has earned them more."""

from collections.abc import Callable

from loadchaos import apis
from loadchaos.data.exchange import Exchange, Row
from loadchaos.data.tally import Tally

_LARGE_SHARE = 0.4
"""Where only large witnesses can be seen to hit the cache, they get this share of the witnesses' prompt tokens."""


class TokenBudget:
    """Prompt tokens that came from the cache are not counted, since they take nothing from the load."""

    def __init__(self) -> None:
        self._references, self._under_load = Tally(), Tally()
        self._large_prompt_tokens = 0

    def add_reference(self, row: Row) -> None:
        self._references.prompt_tokens += row.prompt_tokens - (row.cached_tokens or 0)
        self._references.tokens += row.tokens

    def add(self, exchange: Exchange, *, is_large: bool = False) -> None:
        """A request that was sent beside the load."""
        row = exchange.row
        # A request whose client left states no usage.
        computed = (row.prompt_tokens or apis.prompt_tokens(exchange.op)) - (row.cached_tokens or 0)
        self._under_load.prompt_tokens += computed
        self._under_load.tokens += row.tokens
        if is_large:
            self._large_prompt_tokens += computed

    @property
    def owes_large_ones(self) -> bool:
        return self._large_prompt_tokens <= _LARGE_SHARE * self._under_load.prompt_tokens

    def allows(self, share: float, load: Tally, probes: Tally) -> bool:
        """Whether the witnesses are within this share of the run's other tokens, in all and in output alone."""
        return self._is_within(share, load, probes, _all_tokens) and self._is_within(share, load, probes, _output)

    def allows_long_prompts(self, share: float, load: Tally) -> bool:
        return self._is_within(share, load, Tally(), _all_tokens)

    def _is_within(self, share: float, load: Tally, probes: Tally, count: Callable[[Tally], int]) -> bool:
        references, under_load = count(self._references), count(self._under_load)
        other_probes = max(0, count(probes) - references - under_load)
        # The references use up at most half of the share, so that witnesses are sent from the first round on.
        spent = under_load + min(references, under_load)
        return spent < share * (count(load) + other_probes)


def _all_tokens(tally: Tally) -> int:
    return tally.prompt_tokens + tally.tokens


def _output(tally: Tally) -> int:
    return tally.tokens
