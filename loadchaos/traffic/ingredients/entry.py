"""What there is to know about an ingredient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Row
from loadchaos.data.op import Op
from loadchaos.data.profile import Profile
from loadchaos.traffic.ingredients import effects

Family = Literal[
    "kind", "tools", "prompt", "output", "sampling", "routing", "invalid", "client", "pair", "depth", "condition"
]
F = TypeVar("F")


@dataclass(frozen=True)
class Ingredient:
    name: str
    family: Family
    description: str
    needs: tuple[str, ...] = ()
    """The features that the server must not refuse."""
    obstacle: Callable[[Baseline], str] = lambda baseline: ""
    """Any other reason why it cannot be used on a server."""
    hunt_obstacle: Callable[[Profile, Baseline, float], str] = lambda profile, baseline, round_s: ""
    """Why a hunt with rounds of this length does not choose it by itself."""
    acted: Callable[[Op, Row], bool] = effects.began
    """Whether it took effect in a request that has ended. The op's body may hold only its numeric settings."""
    weight: int = 1
    """How strongly a hunt prefers it. What appears in many public bug reports weighs more."""
    most_per_round: int | None = None
    """For a costly one, about how many requests of a round may get it. More would leave no time for the others."""
    least_share: float = 0
    """The least share of a round's requests that gets it."""
    goes_with: str = ""
    """Another ingredient that a round with this one gets too, since this one does only part of its job without."""
    cuts_short: bool = False
    """It ends a request before other ingredients can act, so fewer requests get it."""
    sets_limit: bool = False
    """It is the request's token limit, so a later ingredient that changes the limit undoes it."""
    leaves: bool = False
    """Its client goes away, which `chaos.cancel: 0` forbids."""
    fills_context: bool = False
    """Its body is as large as the context. A hunt gives it to set groups, since a share would bound no memory."""
    brings: tuple[str, ...] = ()
    """A request that has this one always has these too."""
    overlaps: bool = False
    """A client has two requests open at once."""
    requests: int = 2
    """How many requests its group has, if it is a pair."""
    multibyte: bool = False
    """The request is written in a language of multi-byte characters."""

    @property
    def invalid(self) -> bool:
        """It makes a request wrong on purpose."""
        return self.family == "invalid"

    @property
    def may_hide_others(self) -> bool:
        """When it acts, the request is over before a fault of its other ingredients need have shown."""
        return self.ends_early or self.leaves or self.acted is effects.ended_before_limit

    @property
    def ends_early(self) -> bool:
        return self.cuts_short or self.invalid

    @property
    def addable(self) -> bool:
        """A workload's `ingredients` may name it. The others follow from its own keys, or need a whole round."""
        return self.family not in ("kind", "tools", "depth", "condition")


@dataclass(frozen=True, kw_only=True)
class Applied(Ingredient, Generic[F]):
    """An ingredient with the function that applies it."""

    apply: F


def entry(table: dict[str, Applied[F]], ingredient: Ingredient) -> Callable[[F], F]:
    """A decorator that adds an ingredient to a table, with the decorated function as its `apply`."""

    def add(apply: F) -> F:
        table[ingredient.name] = Applied(**vars(ingredient), apply=apply)
        return apply

    return add
