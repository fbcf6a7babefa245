"""Faults of the layers that turn Messages and Responses into chat and back. Chat itself stays healthy."""

import uuid

from loadchaos.sim.behaviour import Behaviour
from loadchaos.sim.jobs import Job, Piece, Sequence
from loadchaos.sim.request import Json
from loadchaos.sim.traits import Api
from loadchaos.sim.words import Token

_ENDINGS = ("response.completed", "response.incomplete")


def _with_response(event: Json, **fields: object) -> list[Json]:
    return [event | {"response": event["response"] | fields}]


class BlockIndexReused(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        params, tokens = sequence.params, sequence.completion.tokens
        is_thinking = bool(tokens) and tokens[0].kind == "reasoning"
        if params.api == "messages" and params.plain and is_thinking and sequence.rng.random() < 1 / 3:
            tokens.insert(0, Token("\n"))

    def on_event(self, job: Job, event: Json) -> list[Json]:
        kinds = [token.kind for token in job.sequences[0].completion.tokens[:2]]
        if kinds == ["content", "reasoning"] and event["type"].startswith("content_block") and event["index"]:
            return [event | {"index": event["index"] - 1}]
        return [event]


class ThinkingInTextBlock(Behaviour):
    def on_event(self, job: Job, event: Json) -> list[Json]:
        if event.get("content_block", {}).get("type") == "thinking":
            return [event | {"content_block": {"type": "text", "text": ""}}]
        return [event]


class ToolUseWithoutInput(Behaviour):
    def on_event(self, job: Job, event: Json) -> list[Json]:
        is_input = event["type"] == "content_block_delta" and event["delta"]["type"] == "input_json_delta"
        return [] if is_input else [event]


class MessagesKeepsOneCall(Behaviour):
    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        if sequence.params.api == "messages" and piece.call > 0:
            return piece._replace(kind="hidden", text="", name="")
        return piece


class MessagesDropsSystem(Behaviour):
    def on_converted(self, api: Api, chat: Json) -> None:
        if api == "messages":
            chat["messages"] = [message for message in chat["messages"] if message["role"] != "system"]


class WrongContentIndex(Behaviour):
    def on_event(self, job: Job, event: Json) -> list[Json]:
        return [event | {"content_index": event["output_index"]} if "content_index" in event else event]


class NoTerminalEvent(Behaviour):
    def on_event(self, job: Job, event: Json) -> list[Json]:
        return [] if event["type"] in _ENDINGS and job.params.stream and job.sequences[0].calls else [event]


class ItemIdsChange(Behaviour):
    """The final output is parsed anew from the whole text, and gets new names."""

    field = "id"

    def on_event(self, job: Job, event: Json) -> list[Json]:
        if event["type"] not in _ENDINGS:
            return [event]
        return _with_response(event, output=[self._renamed(item) for item in event["response"]["output"]])

    def _renamed(self, item: Json) -> Json:
        if self.field not in item:
            return item
        return item | {self.field: f"{item[self.field].partition('_')[0]}_{uuid.uuid4().hex[:16]}"}


class CallIdChanges(ItemIdsChange):
    field = "call_id"


class CutEventCompleted(Behaviour):
    def on_event(self, job: Job, event: Json) -> list[Json]:
        return [event | {"type": "response.completed"} if event["type"] == "response.incomplete" else event]


class CutSaysCompleted(Behaviour):
    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        is_cut = sequence.params.api == "responses" and piece.finish == "length"
        return piece._replace(finish="stop") if is_cut else piece


class ChainHistoryLost(Behaviour):
    def chained_history(self, history: list[Json]) -> list[Json]:
        return [] if self.engine.running else history


class ChainHistoryCrossed(Behaviour):
    last: list[Json] | None = None

    def chained_history(self, history: list[Json]) -> list[Json]:
        stale, self.last = self.last, history
        is_foreign = stale is not None and stale[0] != history[0]
        return stale if stale and is_foreign and self.engine.running and self.engine.rng.random() < 1 / 3 else history


HOOKS: dict[str, type[Behaviour]] = {
    "block-index-reused": BlockIndexReused,
    "thinking-in-text-block": ThinkingInTextBlock,
    "tool-use-without-input": ToolUseWithoutInput,
    "messages-keeps-one-call": MessagesKeepsOneCall,
    "messages-drops-system": MessagesDropsSystem,
    "wrong-content-index": WrongContentIndex,
    "no-terminal-event": NoTerminalEvent,
    "call-id-changes": CallIdChanges,
    "item-ids-change": ItemIdsChange,
    "cut-event-completed": CutEventCompleted,
    "cut-says-completed": CutSaysCompleted,
    "chain-history-lost": ChainHistoryLost,
    "chain-history-crossed": ChainHistoryCrossed,
}
