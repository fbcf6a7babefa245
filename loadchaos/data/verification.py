"""Verifying a reply: what a server offers for that, and what a second computation of a reply showed."""

from typing import Literal

from msgspec import Struct

from loadchaos.data.units import Json

Scoring = Literal["", "prompt_logprobs", "logprob_start_len"]
"""The field by which a server gives the logprobs of a prompt's own tokens; empty if it has none."""
Method = Literal["score", "resend"]
"""A reply is given back as a prompt, or its request is sent again."""


class Means(Struct, frozen=True, omit_defaults=True):
    """What a server was seen to offer for computing a reply again."""

    logprobs: bool = False
    cold_field: str = ""
    """The field that keeps a request from the prefix cache; empty if none is known to."""
    scoring: Scoring = ""
    id_fields: Json = {}
    """With these, a chat reply has the ids of its prompt and of its own tokens."""
    streams_ids: bool = True
    scores_text: bool = False
    """A reply can also be scored as the start of an assistant's turn, which needs no ids and may hold pictures."""
    counts_cached: bool = True
    """`prompt_tokens` is the same with a cache hit as without."""
    hides_tokens: bool = False
    """The model may generate reasoning that is counted and not shown."""
    has_default_penalty: bool = False
    """A request that sets no repetition penalty gets the model's own, and its logprobs have been through that."""
    reported: Literal["raw", "tempered", "truncated"] = "raw"
    """What a reply's logprobs have been through: nothing, temperature and penalties, or `top_k` and `top_p` too."""


class Marks(Struct, frozen=True):
    """Which requests of a round are verified, and what they may ask for to that end."""

    share: float = 0.0
    means: Means = Means()


class Deviation(Struct, omit_defaults=True):
    """One way in which a reply departs from another computation of it."""

    cause: str
    seen: str
    position: int = 0
    """The first token that is off, counted from 0."""
    sizes: dict[int, float] = {}
    """By position, how far a logprob is off. These count by how far they pass the server's noise."""
    chance: float = 1.0
    """For a deviation that has no sizes: the most that a healthy reply is likely to show such a one."""


class Mismatch(Struct, omit_defaults=True):
    """Sums over the tokens whose logprob in decoding was compared with that in a prefill."""

    tokens: int = 0
    absolute: float = 0.0
    k3: float = 0.0

    def add(self, other: "Mismatch") -> None:
        self.tokens += other.tokens
        self.absolute += other.absolute
        self.k3 += other.k3


class Comparison(Struct, omit_defaults=True):
    """A reply beside one other computation of it."""

    tokens: int = 0
    """So many of its tokens were compared. Two generations can be compared only until they part."""
    tested: tuple[str, ...] = ()
    """The causes that could have shown."""
    deviations: list[Deviation] = []
    largest_shift: float | None = None
    mean_shift: float = 0.0
    """Of a logprob, over the positions at which both have one."""
    mismatch: Mismatch | None = None
    step: float = 0.0
    """The step between the values that the other computation's logits can take, where it is coarse enough to show."""
    reached_answer: bool = True
    """The comparison got past the reasoning."""


class TokenScores(Struct, array_like=True):
    text: str
    logprob: float | None
    """As the reply gave it; None if it came without."""
    again: float | None
    """As the idle server computed it; None if the token was not among those that it listed."""
    best: str = ""
    best_logprob: float | None = None
    """The likeliest token there, by the idle server."""


class WrongToken(Struct):
    """The first wrong token of a reply, and the scores around it."""

    position: int
    """Counted from 0, over all that the reply generated."""
    before: str
    """The end of the text before it."""
    scores: list[TokenScores]
    index: int
    """Its place among `scores`."""


class Verified(Struct):
    """How much of the load's finished output was computed a second time."""

    replies: int = 0
    tokens: int = 0
    share: float = 0.0
    smallest_error: float | None = None
    """The smallest shift of a logprob that would have counted; None if no logprobs were compared."""
    rules_out: int | None = None
    """A fault that spoils one reply in so many would have been met, with a chance of 95%."""
    by_method: dict[str, int] = {}
    mean_abs_logprob_diff: float | None = None
    kl_k3: float | None = None
    """Both are between decoding and prefill, for each token. The second is the K3 estimate of their KL divergence."""
    proven: int = 0
    cleared: int = 0
    open: int = 0
    """What became of the replies that were suspected."""
