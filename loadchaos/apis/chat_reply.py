"""The reply of the Chat Completions and Completions APIs, in any server's dialect."""

from typing import Any

import msgspec
from msgspec import Struct

from loadchaos.apis.chunk_template import ChunkTemplate, template_of
from loadchaos.apis.decoder import MAX_PARTS, Decoder, OpenChoice
from loadchaos.apis.errors import DECODE_ERRORS, excerpt, read_refusal
from loadchaos.apis.fields import as_object
from loadchaos.apis.logprobs import has_logprobs, logprobs_in
from loadchaos.apis.prompt_scores import extras_in, has_prompt_ids
from loadchaos.data.exchange import Call, Usage, clip


class Function(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class TextPart(Struct, gc=False):
    text: str | None = None


class ContentPart(TextPart, gc=False):
    """One item of a content that is a list. A part of another kind, such as an image, has none of these fields."""

    thinking: str | list[TextPart] | None = None
    refusal: str | None = None


class Delta(Struct, gc=False):
    content: str | list[ContentPart] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[CallDelta] | None = None
    refusal: str | None = None


class FrameChoice(Struct, gc=False):
    index: int = 0
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    token_ids: Any = None
    response_token_ids: Any = None
    """SGLang's name for `token_ids` in a whole chat reply."""


class FrameUsage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    # These are optional extras, so a value of an odd type is ignored and is no flaw.
    reasoning_tokens: Any = None
    prompt_tokens_details: Any = None
    completion_tokens_details: Any = None

    def neutral(self) -> Usage:
        reasoning = as_object(self.completion_tokens_details).get("reasoning_tokens") or self.reasoning_tokens
        cached = as_object(self.prompt_tokens_details).get("cached_tokens")
        extras = (count if type(count) is int else None for count in (reasoning, cached))
        return Usage(self.prompt_tokens, self.completion_tokens, self.total_tokens, *extras)


class Frame(Struct, gc=False):
    id: str | None = None
    choices: list[FrameChoice] | None = None
    usage: FrameUsage | None = None
    error: Any = None
    message: Any = None
    timings: Any = None


decode_frame = msgspec.json.Decoder(Frame).decode


def _add_parts(choice: OpenChoice, parts: list[ContentPart]) -> bool:
    """Returns whether they held any output."""
    has_output = False
    for part in parts:
        thinking = part.thinking
        thought = "".join(each.text or "" for each in thinking) if isinstance(thinking, list) else thinking
        for held, text in ((choice.content, part.text), (choice.reasoning, thought), (choice.refusal, part.refusal)):
            if text:
                held.extend(text.encode())
                has_output = True
    return has_output


class ChatDecoder(Decoder):
    def _template_for(self, piece: bytes, event: Frame) -> ChunkTemplate | None:
        part = event.choices[0] if event.choices and len(event.choices) == 1 else None
        if not (part and part.delta and (text := part.delta.content) and isinstance(text, str)):
            return None
        if event != Frame(event.id, [FrameChoice(part.index, Delta(text))]) or has_logprobs(piece):
            return None
        self._templates_left -= 1
        return template_of(piece, text.encode(), self._choices[part.index].content)

    def _read(self, name: str, data: bytes) -> Frame | None:
        reply = self._reply
        try:
            frame = decode_frame(data)
        except DECODE_ERRORS:
            if (mended := self._not_a_frame(data)) is None:
                return None
            frame = mended
        if frame.id != reply.id and frame.id:
            if reply.id and frame.choices:
                self._flaw("id-changed", f"{clip(reply.id, 80)}, then {clip(frame.id, 80)}")
            reply.id = reply.id or frame.id
        if frame.usage is not None:
            reply.usage = frame.usage.neutral()
        if frame.error or (frame.message and not frame.choices):
            reply.error = reply.error or read_refusal(data)
        if frame.choices:
            self._add_choices(frame, data)
            if has_logprobs(data):
                for index, entries in logprobs_in(data):
                    if choice := self._choices.get(index):
                        choice.add_logprobs(entries, self.most_logprobs)
        if not reply.prompt_ids and has_prompt_ids(data):
            self._add_extras(data)
        if frame.timings and as_object(frame.timings).get("draft_n"):
            reply.drafted = True
        return frame

    def _add_extras(self, data: bytes) -> None:
        extras = extras_in(data, self.scores_from)
        self._reply.prompt_ids, self._reply.prompt_scores = extras.prompt_ids, extras.prompt_scores
        for index, ids in enumerate(extras.output_ids):
            if index in self._choices and not self._choices[index].token_ids:
                self._add_token_ids(self._choices[index], ids)

    def _not_a_frame(self, data: bytes) -> Frame | None:
        if self._framer is not None and data.strip() in (b"[DONE]", b""):
            self._reply.done |= bool(data.strip())
            return None
        return self._salvage(data, Frame)

    def _add_choices(self, frame: Frame, data: bytes) -> None:
        for part in frame.choices or ():
            if (choice := self._choices.get(part.index)) is None:
                if len(self._choices) >= MAX_PARTS + self.choices_due:
                    return self._flood("oversize", f"more than {len(self._choices)} choices")
                choice = self._choices[part.index] = OpenChoice()
            delta, text, output = part.delta or part.message, part.text, False
            if delta is not None:
                if isinstance(delta.content, list):
                    output = _add_parts(choice, delta.content)
                else:
                    text = delta.content or text
                if delta.refusal:
                    choice.refusal += delta.refusal.encode()
                    output = True
                if thought := delta.reasoning or delta.reasoning_content:
                    choice.reasoning += thought.encode()
                    output = True
                if delta.tool_calls:
                    for position, call in enumerate(delta.tool_calls):
                        output |= self._add_call(choice, call, position if part.delta is None else call.index)
            if text:
                choice.content += text.encode()
                output = True
            if output:
                self.chunks += 1
                if choice.finish or self._reply.done:
                    self._flaw("after-end", excerpt(data))
            if ids := part.token_ids or (part.message and part.response_token_ids):
                self._add_token_ids(choice, ids)
            if part.finish_reason:
                finish = clip(part.finish_reason, 80)
                if choice.finish and choice.finish != finish:
                    self._flaw("two-finishes", f"{choice.finish}, then {finish}")
                choice.finish = finish
        return None

    def _add_token_ids(self, choice: OpenChoice, ids: Any) -> None:
        if isinstance(ids, list) and all(type(token_id) is int and token_id.bit_length() < 64 for token_id in ids):
            choice.token_ids += ids
        else:
            self._flaw("wrong-type", f"`token_ids` is no list of ids: {clip(str(ids), 80)}")

    def _add_call(self, choice: OpenChoice, delta: CallDelta, index: int | None) -> bool:
        name = delta.function and delta.function.name
        arguments = delta.function and delta.function.arguments
        if index is None:
            index = len(choice.calls) if name or not choice.calls else next(reversed(choice.calls))
        if index not in choice.calls:
            if len(choice.calls) >= MAX_PARTS + self._token_limit:
                self._flood("oversize", "more tool calls than tokens")
                return False
            choice.calls[index] = Call(), bytearray()
        call, text = choice.calls[index]
        call.id = call.id or clip(delta.id or "", 200)
        if name and name != call.name:
            call.name = clip(call.name + name, 1000)
        if isinstance(arguments, dict):
            self._flaw("arguments-type", "an object")
            text += msgspec.json.encode(arguments)
        elif arguments:
            text += arguments.encode()
        self.tool_chunks += bool(name or arguments)
        return bool(name or arguments)
