"""The reply of the Responses API, and the grammar of its stream."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from loadchaos.apis.errors import DECODE_ERRORS, read_refusal
from loadchaos.apis.fields import as_object
from loadchaos.apis.logprobs import listed_logprobs
from loadchaos.apis.typed_events import Piece, TypedEventsDecoder
from loadchaos.data.exchange import EARLY_FINISHES, Call, Refusal, Usage, clip

_ITEMS = {"message": "content", "reasoning": "reasoning", "function_call": "call"}
_TEXT = "response.output_text.delta"
_DELTAS = {
    _TEXT: "content",
    "response.refusal.delta": "refusal",
    "response.function_call_arguments.delta": "call",
    "response.reasoning.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}
_TERMINAL = ("response.completed", "response.incomplete", "response.failed")


class Part(Struct, gc=False):
    type: str = ""
    text: str | None = None
    refusal: str | None = None
    logprobs: Any = None


class Item(Struct, gc=False):
    type: str = ""
    id: str | None = None
    status: str | None = None
    content: list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: Any = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    """A string in a function call. Some of the other kinds of item have an object."""

    def text(self) -> str:
        if self.type == "function_call":
            is_text = isinstance(self.arguments, str | None)
            return self.arguments or "" if is_text else msgspec.json.encode(self.arguments).decode()
        return "".join(part.text or part.refusal or "" for part in self.content or self.summary or ())


class Counts(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens_details: Any = None
    output_tokens_details: Any = None

    def neutral(self) -> Usage:
        reasoning = as_object(self.output_tokens_details).get("reasoning_tokens")
        cached = as_object(self.input_tokens_details).get("cached_tokens")
        extras = (count if type(count) is int else None for count in (reasoning, cached))
        return Usage(self.input_tokens, self.output_tokens, self.total_tokens, *extras)


class Response(Struct, gc=False):
    id: str | None = None
    status: str | None = None
    output: list[Item] | None = None
    usage: Counts | None = None
    incomplete_details: Any = None
    error: Any = None


class Numbered(Struct, gc=False):
    sequence_number: int | None = None


class Event(Numbered, gc=False):
    type: str = ""
    item_id: str | None = None
    output_index: int | None = None
    content_index: int | None = None
    delta: str | None = None
    logprobs: Any = None
    text: str | None = None
    arguments: str | None = None
    part: Part | None = None
    item: Item | None = None
    response: Response | None = None


def _essence(kind: str, text: str) -> str:
    """Servers trim blanks and a cut character, and write arguments anew, when they put a whole item together."""
    if kind == "call":
        with suppress(ValueError, RecursionError):
            return json.dumps(json.loads(text or "{}"), sort_keys=True)
    return "".join(text.split()).rstrip("\ufffd")


class ResponsesDecoder(TypedEventsDecoder):
    EVENT, DECODER = Event, msgspec.json.Decoder(Event)

    def __init__(self, *, streamed: bool, token_limit: int, status: int = 200) -> None:
        super().__init__(streamed=streamed, token_limit=token_limit, status=status)
        self._places: dict[str, int] = {}
        """The place of each item by its id. llama.cpp gives no indexes, and knows a call by its `call_id`."""
        self._done: dict[int, Item] = {}
        self._open_parts: set[int] = set()
        """The places of the items that have an open part."""
        self._last_number: int | None = None

    def _read_whole(self, data: bytes) -> None:
        response = self._document(data, Response)
        if response is not None and (response.output is not None or response.status == "failed"):
            self._take_whole_items(response.output or [])
            self._conclude(response, response.status or "")

    def _take_whole_items(self, items: list[Item]) -> None:
        for item in items:
            self._fill(self._open_item(item), item)
            self._keep_if_sealed(item)

    def _keep_if_sealed(self, item: Item) -> None:
        if item.type == "reasoning" and item.encrypted_content and not self.flooded:
            summary = [{"type": "summary_text", "text": part.text} for part in item.summary or ()]
            sealed = {"type": item.type, "id": item.id, "summary": summary, "encrypted_content": item.encrypted_content}
            self._choice.sealed.append(sealed)

    def _open_item(self, item: Item) -> Piece:
        kind = _ITEMS.get(item.type, "")
        call = Call(clip(item.call_id or "", 200), clip(item.name or "", 1000)) if kind == "call" else None
        return self._open(Piece(kind, call))

    def _fill(self, piece: Piece, item: Item) -> None:
        """Take the output of an item that had no deltas."""
        if piece.call and not isinstance(item.arguments, str | None):
            self._flaw("arguments-type", "an object")
        if piece.kind == "content" and any(part.refusal for part in item.content or ()):
            piece.kind = "refusal"
        if piece.kind:
            self._add(piece, item.text())
        for part in item.content or ():
            self._add_logprobs(part.logprobs)

    def _add_logprobs(self, listed: Any) -> None:
        if listed:
            self._choice.add_logprobs(listed_logprobs(listed), self.most_logprobs)

    def _conclude(self, response: Response, status: str) -> None:
        reply, output = self._reply, response.output or []
        self._has_begun = self._has_ended = True
        reply.id = clip(response.id or "", 2000) or reply.id
        reply.usage = response.usage.neutral() if response.usage else None
        if status == "failed" or response.error:
            stated = read_refusal(msgspec.json.encode(response.error)) if response.error else None
            reply.error = reply.error or stated or Refusal("the response has the status `failed`")
        elif status == "incomplete":
            reason = as_object(response.incomplete_details).get("reason")
            self._choice.finish = reason if reason in ("content_filter", *EARLY_FINISHES) else "length"
        elif status == "completed":
            self._choice.finish = "tool_calls" if any(piece.call for piece in self._pieces) else "stop"
            if any(item.status == "incomplete" for item in (*output, *self._done.values())):
                self._object("cut-item", "an item is `incomplete`, and the response is `completed`")
                self._choice.finish = "length"
        elif status:
            self._choice.finish = status if status == "cancelled" else f"status {clip(status, 60)}"

    def _see(self, event: Event) -> None:
        if not self._has_begun and event.type != "response.created":
            self._object("first-event", f"`{event.type}` came before `response.created`")
        if (number := event.sequence_number) is not None and number - 1 == self._last_number:
            self._last_number = number
        else:
            self._number(number)
        self._has_begun = True

    def _number(self, number: int | None) -> None:
        """llama.cpp numbers no event, which is its dialect."""
        last, self._last_number = self._last_number, number
        if self._has_begun and (last is None) != (number is None):
            self._object("unnumbered", "only some events have a `sequence_number`")
        elif number is not None and number != (0 if last is None else last + 1):
            self._object("sequence", f"the number {number} came {'first' if last is None else f'after {last}'}")

    def _skip(self, data: bytes) -> None:
        with suppress(*DECODE_ERRORS):
            if (number := msgspec.json.decode(data, type=Numbered).sequence_number) is not None:
                self._last_number = number

    def _created(self, event: Event) -> None:
        self._same_response(event.response)

    def _same_response(self, response: Response | None) -> None:
        if given := clip((response and response.id) or "", 2000):
            if self._reply.id not in ("", given):
                self._object("response-id", f"the response was {clip(self._reply.id, 80)}")
            self._reply.id = given

    def _item_added(self, event: Event) -> None:
        item, place = event.item or Item(), len(self._pieces)
        if item.id in self._places:
            self._object("order", "an item was added twice")
        elif event.output_index not in (None, place):
            self._object("list-index", f"the item at place {place} has `output_index` {event.output_index}")
        if self._done.get(place - 1, Item()).status == "incomplete":
            self._object("cut-item", "an item came after one that is `incomplete`")
        piece = self._open_item(item)
        if not self.flooded:
            piece.id = clip(item.id or "", 2000)
            self._places |= {clip(name, 2000): place for name in (item.call_id, item.id) if name}

    def _place_of(self, event: Event, name: str | None) -> int | None:
        """The place of the open item that an event belongs to."""
        place, index = self._places.get(name or ""), event.output_index
        if place is None:
            # With neither an id nor an index, it can only mean the latest item.
            place = len(self._pieces) - 1 if index is None and not name else index
            if place is None or not 0 <= place < len(self._pieces):
                self._object("order", f"`{event.type}` is for an item that was never added")
                return None
            if name and self._pieces[place].id:
                self._object("item-id", f"the item was added as {clip(self._pieces[place].id, 80)}")
        elif index != place and index is not None:
            self._object("list-index", f"the item at place {place} has `output_index` {index}")
        if place in self._done:
            self._object("order", f"`{event.type}` is for an item that is done")
        return place

    def _part_added(self, event: Event) -> None:
        if (place := self._place_of(event, event.item_id)) is not None:
            piece = self._pieces[place]
            piece.parts, piece.part_start = piece.parts + 1, len(piece.text)
            self._open_parts.add(place)
            self._check_content_index(event, piece)

    def _check_content_index(self, event: Event, piece: Piece) -> None:
        if piece.parts and event.content_index not in (None, piece.parts - 1):
            self._object("list-index", f"the part at place {piece.parts - 1} has `content_index` {event.content_index}")

    def _delta(self, event: Event) -> None:
        kind, place = _DELTAS[event.type], self._place_of(event, event.item_id)
        piece = None if place is None else self._pieces[place]
        if piece is not None and piece.kind != kind:
            if (piece.kind, kind) == ("content", "refusal"):
                piece.kind = kind
            else:
                self._object("delta-type", f"`{event.type}` is for an item of another type")
                piece = None
        if piece is None:
            return None if kind == "call" else self._add(self._stray(kind), event.delta)
        if kind == "content":
            if place not in self._open_parts:
                self._object("order", "text came outside a content part")
            elif event.content_index != piece.parts - 1:
                self._check_content_index(event, piece)
            if event.logprobs:
                self._add_logprobs(event.logprobs)
        return self._add(piece, event.delta)

    def _text_done(self, event: Event) -> None:
        if (place := self._place_of(event, event.item_id)) is not None:
            piece = self._pieces[place]
            self._check_content_index(event, piece)
            self._check_sum(piece, piece.text[piece.part_start :], event.arguments if piece.call else event.text)

    def _part_done(self, event: Event) -> None:
        if (place := self._place_of(event, event.item_id)) is not None:
            piece = self._pieces[place]
            if piece.kind == "content":
                if place not in self._open_parts:
                    self._object("order", "a content part is done that was not open")
                self._check_content_index(event, piece)
                self._check_sum(piece, piece.text[piece.part_start :], event.part.text if event.part else None)
            self._open_parts.discard(place)

    def _check_sum(self, piece: Piece, deltas: bytearray, stated: str | None) -> None:
        """A call may come whole, with no deltas."""
        if stated is None or (piece.call and not deltas) or (text := deltas.decode()) == stated:
            return
        if _essence(piece.kind, text) != _essence(piece.kind, stated):
            self._object("sum", f"the deltas gave {clip(text, 120)!r}")

    def _item_done(self, event: Event) -> None:
        item = event.item or Item()
        name = item.call_id if item.call_id in self._places and item.id not in self._places else item.id
        if (place := self._place_of(event, name or item.call_id)) is None:
            return self._take_whole_items([item])
        piece, self._done[place] = self._pieces[place], item
        piece.is_open = False
        self._keep_if_sealed(item)
        if piece.kind == "content" and place in self._open_parts:
            self._object("order", "an item is done while its content part is open")
        if call := piece.call:
            if call.id and item.call_id and call.id != clip(item.call_id, 200):
                self._object("item-id", f"the call was added as {call.id}")
            call.id, call.name = clip(item.call_id or call.id, 200), clip(item.name or call.name, 1000)
        # Reasoning may be streamed as a summary, and stated in full or not at all.
        if piece.kind in ("content", "call"):
            self._check_sum(piece, piece.text, item.text())
        if not piece.text:
            self._fill(piece, item)
        return None

    def _terminal(self, event: Event) -> None:
        response, said = event.response or Response(), event.type.removeprefix("response.")
        status = response.status or said
        self._same_response(response)
        if status != said and "failed" not in (status, said):
            self._flaw("terminal-status", f"the event is `{event.type}`, and its status is `{clip(status, 60)}`")
        if said == "failed" or status not in ("completed", "incomplete", "cancelled", "failed"):
            status = said
        if status == "completed" and any(piece.is_open for piece in self._pieces):
            self._object("order", "the response is completed while an item is not done")
        if response.output is not None and status in ("completed", "incomplete"):
            self._check_output(response.output, is_cut=status == "incomplete")
        self._conclude(response, status)

    def _check_output(self, output: list[Item], *, is_cut: bool) -> None:
        """The final output against the items as they were done. A cut item is not complete, and may yet change."""
        if not self._pieces and not self._strays:
            if any(item.text() for item in output):
                self._object("sum", "no event brought the final output")
            return self._take_whole_items(output)
        if len(self._done) < len(self._pieces):
            return None
        done = [item for _, item in sorted(self._done.items())]
        (old_text, old_calls), (new_text, new_calls) = _substance(done), _substance(output)
        if (old_text, old_calls) != (new_text, new_calls):
            was, now = (old_calls, new_calls) if old_calls != new_calls else (old_text, new_text)
            words = f"the items were done as {clip(str(was), 200)}, and the final output has {clip(str(now), 200)}"
            return self._flaw("sum" if is_cut or not output else "item-changed", words)
        for field, kind in ("call_id", "call-id"), ("id", "item-id"):
            old, new = ([getattr(item, field) for item in items if item.type in _ITEMS] for items in (done, output))
            changed = [pair for pair in zip(old, new, strict=False) if all(pair) and pair[0] != pair[1]]
            if changed and len(old) == len(new):
                before, after = (clip(each, 80) for each in changed[0])
                self._flaw(kind, f"an item was done with the `{field}` {before}, and the final output has {after}")
        return None

    HANDLERS: ClassVar[Mapping[str, Callable[[Any, Any], None]]] = {
        "response.created": _created,
        "response.in_progress": _created,
        "response.output_item.added": _item_added,
        "response.content_part.added": _part_added,
        **dict.fromkeys(_DELTAS, _delta),
        "response.output_text.done": _text_done,
        "response.function_call_arguments.done": _text_done,
        "response.content_part.done": _part_done,
        "response.output_item.done": _item_done,
        **dict.fromkeys(_TERMINAL, _terminal),
    }


def _substance(items: list[Item]) -> tuple[str, list[tuple[str | None, str]]]:
    """The text of the messages, and each call's name and arguments."""
    text = _essence("content", "".join(item.text() for item in items if item.type == "message"))
    return text, [(item.name, _essence("call", item.text())) for item in items if item.type == "function_call"]
