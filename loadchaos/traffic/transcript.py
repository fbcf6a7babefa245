"""A session's conversation, and its size in the server's tokens."""

from itertools import takewhile
from random import Random

from msgspec.structs import replace

from loadchaos.apis.request import Turn
from loadchaos.apis.think_block import inline_habit
from loadchaos.data.exchange import Choice
from loadchaos.traffic import text

_TEMPLATE_TOKENS = 12
"""What a chat template is taken to add to a turn, until the server's counts tell."""
_TRUNCATED = 0.9
"""A count under this share of the last one shows truncation. Templates drop old reasoning, which takes off less."""
_BELIEVABLE = 0.5
"""A word is at least one token, so a first count under this share of the guess is not of the whole prompt."""
_CLEARED = "(cleared)"


class Transcript:
    """After the opening, its turns come in pairs: the assistant's, and a tool's or the user's answer."""

    def __init__(self, opening: list[Turn], tool_tokens: int) -> None:
        self.turns, self._opening = opening, len(opening)
        self._opening_tokens = self._tokens = tool_tokens + sum(map(_words, opening)) + _TEMPLATE_TOKENS
        self._tokens_per_word = 1
        self._overhead = {"tool": _TEMPLATE_TOKENS, "user": _TEMPLATE_TOKENS}
        """The tokens of a pair beyond its words, by the role of its answer."""
        self._counted = 0
        """The server's count of the last prompt that this one extends; 0 if there is none."""
        self._pairs_since_count = 0
        self.turn_tokens = 0
        """The size of the last pair before it was lengthened."""

    def tokens(self) -> int:
        """The server's last count, and a guess at what has changed since."""
        return self._tokens

    def measure(self, prompt_tokens: int) -> bool:
        """Correct the guess by the server's count, which is 0 if it gave none. Returns whether it truncated."""
        if not prompt_tokens or (not self._counted and prompt_tokens < _BELIEVABLE * self._tokens):
            return False
        if prompt_tokens < _TRUNCATED * self._counted:
            return True
        if len(self.turns) == self._opening:
            self._tokens_per_word = max(1, round(prompt_tokens / self._tokens))
            self._opening_tokens = prompt_tokens
        elif self._counted and self._pairs_since_count == 1:
            role = self.turns[-1].role
            overhead = self._overhead[role] + prompt_tokens - self._tokens
            # A server that cuts the prompt to its context counts less than was added.
            if overhead < -self.turn_tokens:
                return True
            self._overhead[role] = min(overhead, 10 * _TEMPLATE_TOKENS)
        self._tokens = self._counted = prompt_tokens
        self._pairs_since_count = 0
        return False

    @property
    def holds_reasoning(self) -> bool:
        """Whether there is reasoning since the user last spoke. Many templates drop it when the user speaks again."""
        return any(map(_reasoning_words, self._since_the_user()))

    def _since_the_user(self) -> list[Turn]:
        return list(takewhile(lambda turn: turn.role != "user", reversed(self.turns)))

    def add(self, said: Turn, answer: Turn) -> bool:
        """Returns whether the server may now render the earlier turns in another way."""
        may_change = answer.role == "user" and self.holds_reasoning
        if may_change:
            # The guess takes the reasoning to be dropped, since only a count far below it would not be believed.
            self._tokens -= sum(map(_reasoning_words, self._since_the_user())) * self._tokens_per_word
            self._counted = 0
        self.turns = [*self.turns, said, answer]
        self.turn_tokens = self._size(said, answer)
        self._tokens += self.turn_tokens
        self._pairs_since_count += 1
        return may_change

    def lengthen(self, rng: Random, tokens: int) -> None:
        """Add filler to the last answer."""
        if (words := tokens // self._tokens_per_word) > 0:
            self._reword(len(self.turns) - 1, f"{self.turns[-1].text} {text.long_filler(rng, words)}")

    def edit(self, rng: Random) -> bool:
        """Change an answer in the middle, and keep what follows it. Returns whether there was one to change."""
        if not (places := range(self._opening + 1, len(self.turns) - 1, 2)):
            return False
        at = rng.choice(places)
        self._reword(at, f"Corrected: {self.turns[at].text}")
        self._counted = 0
        return True

    def compact(self, room: int) -> None:
        """As agents do: clear results and reasoning, then drop the oldest turns until a third of the room is free."""
        opening, rest = self.turns[: self._opening], self.turns[self._opening :]
        pairs = [_cleared(said, answer) for said, answer in zip(rest[::2], rest[1::2], strict=True)]
        self._tokens, self._counted = self._opening_tokens + sum(self._size(*pair) for pair in pairs), 0
        while pairs and room - self._tokens < (room - self._opening_tokens) / 3:
            self._tokens -= self._size(*pairs.pop(0))
        self.turns = [*opening, *(turn for pair in pairs for turn in pair)]

    def _reword(self, at: int, words: str) -> None:
        before, self.turns[at] = self.turns[at], replace(self.turns[at], content=words)
        self._tokens += (_words(self.turns[at]) - _words(before)) * self._tokens_per_word

    def _size(self, said: Turn, answer: Turn) -> int:
        return max(1, (_words(said) + _words(answer)) * self._tokens_per_word + self._overhead[answer.role])


def _cleared(said: Turn, answer: Turn) -> tuple[Turn, Turn]:
    if said.reasoning and not said.sealed:
        said = replace(said, reasoning=_CLEARED)
    return said, replace(answer, content=_CLEARED)


def _reasoning_words(turn: Turn) -> int:
    if turn.role != "assistant":
        return 0
    if inline_habit([Choice(turn.text or "")]):
        return _words(turn)
    return len(turn.reasoning.split())


def _words(turn: Turn) -> int:
    thought = [turn.reasoning] if turn.reasoning else []
    written = " ".join([*thought, turn.text or "", *(call.arguments for call in turn.calls)])
    return written.count(" ") + 1
