"""Faults that damage one field of a reply and leave the others right. Each has a constant form and a rare one."""

import json
from itertools import pairwise

from loadchaos.sim import words
from loadchaos.sim.behaviour import Behaviour
from loadchaos.sim.catalog import RARE_ODDS
from loadchaos.sim.engine import Engine
from loadchaos.sim.jobs import Piece, Sequence
from loadchaos.sim.patterns import GrammarError
from loadchaos.sim.schemas import Sampler
from loadchaos.sim.words import Kind

_OTHER_ENDING = {"stop": "length", "length": "stop"}
_SAMPLES = 8  # A schema whose values are the same in this many samples allows no others.


class Damage(Behaviour):
    rare = False
    once = True  # One damaged piece is enough.

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.rng = engine.rng
        self._victims: set[Sequence] = set()

    def on_prefill_done(self, sequence: Sequence) -> None:
        if self.rare:
            is_hit = self.rng.randrange(RARE_ODDS) == 0
        else:
            is_hit = not sequence.resumed and sequence.params.prompt_logprobs is None
        if is_hit:
            self._victims.add(sequence)
            self.begin(sequence)

    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        if sequence not in self._victims:
            return piece
        damaged = self.damage(sequence, piece)
        if damaged is not piece and self.once:
            self._victims.remove(sequence)
        return damaged

    def on_slot_freed(self, sequence: Sequence) -> None:
        self._victims.discard(sequence)

    def begin(self, sequence: Sequence) -> None:
        """The sequence will be damaged, and has no token yet."""

    def damage(self, sequence: Sequence, piece: Piece) -> Piece:
        return piece

    def is_due(self, piece: Piece) -> bool:
        """True at a random one of the first few pieces that are offered, and at the last piece."""
        return piece.finish is not None or self.rng.random() < 0.3


class Content(Damage):
    kind: Kind = "content"

    def damage(self, sequence: Sequence, piece: Piece) -> Piece:
        word = piece.text.strip()
        constrained = self.kind == "content" and sequence.params.grammar
        is_free = words.is_common(piece.text) if constrained else word.isalnum()
        if piece.kind != self.kind or not is_free or not self.is_due(piece):
            return piece
        if not constrained and self.rng.random() < 0.5:
            return piece._replace(text="")
        return piece._replace(text=piece.text.replace(word, "stone" if word == "river" else "river"))


class Reasoning(Content):
    kind: Kind = "reasoning"


class Calls(Damage):
    """The parser delivers other arguments than the tokens spell."""

    once = False

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._texts: dict[Sequence, dict[int, str]] = {}  # The client gets these texts at these positions.

    def begin(self, sequence: Sequence) -> None:
        tokens, calls = sequence.completion.tokens, sequence.completion.calls
        if not calls:
            return
        start, end = next(pairwise([*calls, len(tokens)]))
        places = [at for at in range(start, end) if tokens[at].text]
        changed = self._changed(sequence, tokens[start].name, "".join(tokens[at].text for at in places))
        if changed is None:
            return
        parts, last = [token.text for token in words.split(changed)], len(places) - 1
        parts += [""] * len(places)
        self._texts[sequence] = dict(zip(places, [*parts[:last], "".join(parts[last:])], strict=True))

    def _changed(self, sequence: Sequence, name: str, text: str) -> str | None:
        schema = next((tool.parameters for tool in sequence.params.tools if tool.name == name), {})
        try:
            arguments = json.loads(text)
            samples = [Sampler(schema, self.rng).sample() for _ in range(_SAMPLES)]
        except (ValueError, GrammarError):
            return None
        if not isinstance(arguments, dict):
            return None
        for sample in samples:
            for key, value in arguments.items():
                if isinstance(sample, dict) and sample.get(key, value) != value:
                    return json.dumps(arguments | {key: sample[key]}, ensure_ascii=False)
        return None

    def damage(self, sequence: Sequence, piece: Piece) -> Piece:
        return piece._replace(text=self._texts.get(sequence, {}).get(sequence.generated - 1, piece.text))

    def on_slot_freed(self, sequence: Sequence) -> None:
        super().on_slot_freed(sequence)
        self._texts.pop(sequence, None)


class Ending(Damage):
    def damage(self, sequence: Sequence, piece: Piece) -> Piece:
        if piece.finish in _OTHER_ENDING:
            return piece._replace(finish=_OTHER_ENDING[piece.finish])
        return piece


class Usage(Damage):
    def begin(self, sequence: Sequence) -> None:
        if sequence.index:
            return
        if self.rng.random() < 0.5:
            sequence.job.prompt_error = self.rng.randint(3, 10)
        else:
            sequence.job.completion_error = self.rng.randint(3, 10)


class Logprobs(Damage):
    needs_decoder = True

    def begin(self, sequence: Sequence) -> None:
        if sequence.decoder:
            sequence.decoder.wrong_kv = self.rng.randrange(1, 2**60)


class UnlikelyToken(Damage):
    needs_decoder = True

    def begin(self, sequence: Sequence) -> None:
        if sequence.decoder:
            planned = sequence.completion.tokens[: sequence.params.max_tokens]
            places = [at for at, token in enumerate(planned) if sequence.decoder.can_replace(token)]
            sequence.decoder.slips_at = len(sequence.given) + self.rng.choice(places or [0])


class Ids(Damage):
    def damage(self, sequence: Sequence, piece: Piece) -> Piece:
        if piece.ids and self.is_due(piece):
            return piece._replace(ids=(words.common(piece.ids[0] + 1).id,))
        return piece


_FIELDS: dict[str, type[Damage]] = {
    "content": Content,
    "reasoning": Reasoning,
    "calls": Calls,
    "ending": Ending,
    "usage": Usage,
    "logprobs": Logprobs,
    "token": UnlikelyToken,
    "ids": Ids,
}
HOOKS: dict[str, type[Behaviour]] = {
    **{f"damaged-{field}": hook for field, hook in _FIELDS.items()},
    **{f"rarely-damaged-{field}": type(hook.__name__, (hook,), {"rare": True}) for field, hook in _FIELDS.items()},
}
