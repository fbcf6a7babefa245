"""An agent's session: turns of calls and results over a prefix that many share, each planned from the last reply."""

import json
from collections.abc import Callable, Generator
from functools import lru_cache
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.promises import Tool
from loadchaos.apis.request import Turn, user
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Choice, Exchange
from loadchaos.data.op import Op
from loadchaos.data.profile import Chaos, Workload
from loadchaos.traffic import past_turns, schemas, text
from loadchaos.traffic.draft import Draft
from loadchaos.traffic.ingredients.clients import misbehave
from loadchaos.traffic.sizes import room_of
from loadchaos.traffic.transcript import Transcript

Steps = Generator[list[Op], list[Exchange], None]
"""It yields the ops to send together, and is sent their exchanges."""

_TURNS = (24, 64)
_REPLY_TOKENS = (24, 64)
_MOST_CANCELS = 3
"""A turn is cancelled at most this often, so that a session goes on whatever `chaos.cancel` is."""
_BLOCK_TOKENS = 16
"""vLLM's default, assumed of a server that does not state its own."""
_PREFIX_PREFILL_S, _PREFIX_TOKENS = 4.0, (256, 32_768)
"""The prefix is prefilled in about this long, and is at most as large as those of today's coding agents."""
_RESULT_PREFILL_S, _LONGEST_RESULT = 0.25, 4096
"""A usual tool result is prefilled in about this long, so that a slow server gets through many turns."""
_OVERFLOW_PREFILL_S = 300.0
"""A server may truncate a prompt and prefill a whole context. Where that takes longer, no huge result is sent."""
_HUGE_RESULT_SHARE = 0.25
_NEARLY_FULL = 0.9
"""Past this share of the context any refusal is right, as our count is a guess and servers keep a reserve."""
_TOOL_TOKENS, _MOST_TOOLS = 100, 48
_SCRIPTED_CALL_SHARE = 0.75
"""So many of the replies that hold no call get one written for them. The others get a user's message."""
_TASK = "Work on the ticket, one step at a time."


class Move(Struct, frozen=True):
    """What happens at one turn. It does not depend on any reply, so every worker can count a session's requests."""

    cancels: int
    branches: bool
    edits: bool


def outline(workload: Workload, chaos: Chaos, rng: Random) -> list[Move]:
    def move(number: int) -> Move:
        cancels = next((count for count in range(_MOST_CANCELS) if rng.random() >= chaos.cancel), _MOST_CANCELS)
        return Move(cancels, number > 0 and rng.random() < workload.branch, number > 2 and rng.random() < workload.edit)

    return [move(number) for number in range(rng.randint(*(workload.turns or _TURNS)))]


def requests_in(moves: list[Move]) -> int:
    return sum(1 + move.cancels + move.branches for move in moves)


class Prefix(Struct, frozen=True):
    name: str
    system: Turn
    tools: list[Tool]


@lru_cache(maxsize=16)  # All the sessions of a worker hold the same objects.
def _prefix(tokens: int, *, has_tools: bool, strict: bool) -> Prefix:
    rng, count = Random(tokens), max(1, min(_MOST_TOOLS, tokens // 3 // _TOOL_TOKENS)) if has_tools else 0
    names = [f"{schemas.TOOL_NAMES[number % len(schemas.TOOL_NAMES)]}_{number}" for number in range(count)]
    tools = [schemas.offer(name, schemas.random_schema(rng, 1, name), strict=strict) for name in names]
    notes = text.filler(rng, max(1, tokens - count * _TOOL_TOKENS))
    system = Turn("system", f"You are an agent that works on tickets. Handbook {tokens}: {notes}")
    return Prefix(f"{tokens}-tokens-{count}-tools", system, tools)


def _prefix_tokens(baseline: Baseline, room: int) -> int:
    """It grows by doubling, so that runs against one server mostly share it."""
    least, most = _PREFIX_TOKENS
    by_speed = 1 << int(_PREFIX_PREFILL_S / baseline.prefill_s).bit_length() >> 1
    return min(max(least, by_speed), most, room // 4)


def open_session(draft: Draft) -> None:
    """The first request, without the prefix."""
    # Two sessions are the same up to where the shorter padding ends, so shared prefixes end all over a block.
    padding = text.one_word(draft.index % _block_tokens(draft.baseline))
    draft.request.turns = [user(f"{padding} {draft.prompt(_TASK).text}".lstrip())]
    draft.limit(_REPLY_TOKENS)


def _block_tokens(baseline: Baseline) -> int:
    """Padding to a larger block would fill the context in a few turns."""
    return min(baseline.hit_tokens or _BLOCK_TOKENS, max(1, room_of(baseline) // _BLOCK_TOKENS))


class Session:
    def __init__(self, draft: Draft, chaos: Chaos, client: str, finish: Callable[[Draft], Op]) -> None:
        """`finish` makes an op of the draft as it stands. `client` names how its clients leave, if they do."""
        self._draft, self._chaos, self._client, self._finish = draft, chaos, client, finish
        baseline, workload, self._rng = draft.baseline, draft.workload, draft.rng
        self._cap = draft.sizes.max_prompt_tokens
        self._room = min(room_of(baseline), self._cap or room_of(baseline))
        self._prefix = _prefix(
            min(workload.prefix_tokens or _prefix_tokens(baseline, self._room), (self._cap or 2**31) // 2),
            has_tools=apis.APIS[draft.api].templated and not baseline.refuses("tools"),
            strict=not baseline.refuses("strict"),
        )
        opening = [self._prefix.system, *(draft.request.turns or ())]
        self._transcript = Transcript(opening, len(self._prefix.tools) * _TOOL_TOKENS)
        self._extends = ""

    def steps(self, moves: list[Move]) -> Steps:
        rng, transcript, choice, is_full = self._rng, self._transcript, Choice(), False
        # Half of the sessions fill the context only at their end, and so go deep. The others go on after it.
        last = len(moves) - 2
        overflow_at = rng.choice((last, rng.randint(last // 4, last))) if last > 3 else len(moves)
        for number, move in enumerate(moves):
            name, branch = f"t{number + 1}", []
            if number:
                if is_full or (self._cap and transcript.tokens() > _NEARLY_FULL * self._cap):
                    self._compact()
                elif move.edits and transcript.edit(rng):
                    self._extends = ""
                if move.branches:
                    branch = [self._op(f"{name}-branch", [*transcript.turns, *self._aside(choice)])]
                    if transcript.holds_reasoning:
                        branch = [replace(branch[0], extends="")]
                self._add_turn(choice, number, overflow_at - number)
            for attempt in range(move.cancels):
                leaving = self._op(f"{name}-left{attempt + 1}", transcript.turns)
                yield [misbehave(leaving, rng, replace(self._chaos, cancel=1), self._client)]
            exchange, *_ = yield [self._op(name, transcript.turns), *branch]
            choice, is_full = self._learn(exchange)

    def _op(self, name: str, turns: list[Turn]) -> Op:
        draft, request = self._draft, self._draft.request
        request.turns, request.tools = turns, self._prefix.tools or None
        op = self._finish(draft)
        needed = self._transcript.tokens() + (request.max_tokens or 0)
        is_near_limit = needed > _NEARLY_FULL * room_of(draft.baseline)
        expect = replace(op.expect, may_refuse="any" if is_near_limit else op.expect.may_refuse or "too-long")
        return replace(op, name=name, expect=expect, prefix=self._prefix.name, extends=self._extends)

    def _learn(self, exchange: Exchange) -> tuple[Choice, bool]:
        """What the model said, and whether the context is full."""
        row, reply, transcript = exchange.row, exchange.reply, self._transcript
        is_past_limit = transcript.tokens() >= self._room
        if row.outcome != "completed" or reply.error:
            is_refused = reply.error is not None and row.outcome != "shed"
            return Choice(), is_past_limit or (is_refused and exchange.op.expect.may_refuse == "any")
        is_truncated = transcript.measure(row.prompt_tokens)
        self._extends = "" if is_truncated else exchange.op.name
        # A faulty reply stays out of the history, or the model would copy it and the checks would excuse the copies.
        is_full = is_truncated or transcript.tokens() >= self._room
        return Choice() if row.flagged else reply.first, is_full

    def _compact(self) -> None:
        self._transcript.compact(self._room)
        self._extends = ""

    def _aside(self, choice: Choice) -> list[Turn]:
        """The turn with which a branch leaves the history."""
        return [
            past_turns.replied(self._draft.baseline, choice),
            user(f"Ticket {self._draft.marker}. Sum up the work so far."),
        ]

    def _add_turn(self, choice: Choice, number: int, turns_to_overflow: int) -> None:
        transcript, rng, tools = self._transcript, self._rng, self._prefix.tools
        baseline = self._draft.baseline
        # Some chat templates refuse a turn with several calls.
        call = next(iter(apis.whole_calls(choice)), None) if tools else None
        if not call and tools and rng.random() < _SCRIPTED_CALL_SHARE and past_turns.may_make_up_calls(baseline):
            tool = rng.choice(tools)
            call = past_turns.made_up_call(baseline, tool.name, json.dumps(schemas.example(tool.parameters)), number)
        said = past_turns.replied(baseline, choice, (call,) if call else ())
        answer = Turn("tool", "Result:", result_of=call.id) if call else user("Go on. Notes:")
        if transcript.add(said, answer):
            self._extends = ""
        tokens, block = self._result_tokens(turns_to_overflow), _block_tokens(baseline)
        # The prompt ends one token before a block's edge, on it, or one token after it.
        tokens += (rng.choice((-1, 0, 1)) - transcript.tokens() - tokens) % block
        transcript.lengthen(rng, min(tokens, self._cap - transcript.tokens()) if self._cap else tokens)

    def _result_tokens(self, turns_to_overflow: int) -> int:
        """Results share out the room that is left, so that the context overflows at the chosen turn."""
        baseline, rng = self._draft.baseline, self._rng
        if self._draft.workload.result_tokens:
            return rng.randint(*self._draft.workload.result_tokens)
        left = self._room - self._transcript.tokens()
        usual = min(_LONGEST_RESULT, int(_RESULT_PREFILL_S / baseline.prefill_s))
        if turns_to_overflow == 0 and baseline.context and not self._cap:
            is_affordable = baseline.context * baseline.prefill_s <= _OVERFLOW_PREFILL_S
            if left <= _LONGEST_RESULT or (is_affordable and rng.random() < _HUGE_RESULT_SHARE):
                return max(0, baseline.context - self._transcript.tokens()) + baseline.context // 50
        turns = turns_to_overflow + 1 if turns_to_overflow > 0 else _TURNS[0]
        share = left // turns - self._transcript.turn_tokens - _block_tokens(baseline)
        return max(0, round(min(usual, share) * rng.uniform(0.5, 1.5)))
