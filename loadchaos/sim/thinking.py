"""Models that think before they answer, and the ways in which healthy servers show and limit their reasoning."""

import zlib
from dataclasses import replace
from itertools import islice, repeat

from loadchaos.sim import edits, model, words
from loadchaos.sim.behaviour import Behaviour
from loadchaos.sim.jobs import Job, Piece, Sequence
from loadchaos.sim.model import Completion
from loadchaos.sim.request import Refusal
from loadchaos.sim.words import HIDDEN, Token

_OPEN, _CLOSE = Token("", "reasoning", name="<think>"), Token("", "reasoning", name="</think>")


class Reasoning(Behaviour):
    lengths = (100, 300)

    def on_prefill_done(self, sequence: Sequence) -> None:
        params, traits = sequence.params, self.engine.traits
        if not params.chat or not (params.thinking or traits.always_thinks):
            return
        if traits.always_thinks and params.forced is not None:
            # No grammar applies until the reasoning is closed, and a forced token never closes it.
            forced = words.word(params.forced)._replace(kind="reasoning")
            masked = params.min_tokens if params.forced in params.stop_ids else 0
            sequence.completion = Completion(self._thoughts(sequence, masked), repeat(forced), endless=True)
        elif not sequence.completion.endless:
            thoughts = self._thoughts(sequence, self._length(sequence))
            if thoughts:
                thoughts[0], thoughts[-1] = _OPEN, _CLOSE
            sequence.completion.tokens[:0] = thoughts

    def _length(self, sequence: Sequence) -> int:
        if self.engine.traits.adaptive_thinking and model.is_trivial(sequence.params):
            return 0
        return sequence.rng.randint(*self.lengths)

    def _thoughts(self, sequence: Sequence, length: int) -> list[Token]:
        prose = words.prose(sequence.rng, not sequence.params.prompt.isascii())
        return [words.shared(token.text, "reasoning", token.certainty) for token in islice(prose, length)]


class SlowReasoning(Reasoning):
    lengths = (2000, 4000)


class HiddenReasoning(Behaviour):
    """A hosted model, which thinks without showing it and declines one prompt in 16 of those with over 20 words."""

    def on_prefill_done(self, sequence: Sequence) -> None:
        params, completion = sequence.params, sequence.completion
        if not params.chat or completion.endless:
            return
        if params.prompt.count(" ") > 20 and zlib.crc32(params.prompt.encode()) % 16 == 0:
            completion.tokens = words.split("I am sorry, but I cannot help with that.", "refusal")
            completion.tail = None
        completion.tokens[:0] = [HIDDEN] * sequence.rng.randint(20, 60)


class UnstatedReasoning(Behaviour):
    """A gateway drops the reasoning, with its logprobs, and passes the count of all tokens on."""

    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        if piece.kind == "reasoning":
            return piece._replace(kind="hidden", text="", sampled=())
        return piece


class NoReasoningParser(Behaviour):
    """The chat template opens the block, so `content` holds the reasoning and then only the closing tag."""

    opener = ""

    def on_prefill_done(self, sequence: Sequence) -> None:
        length = len(edits.thinking(sequence))
        if length and not sequence.completion.endless:
            sequence.completion.tokens[length - 1] = Token("</think>", "reasoning")
            del sequence.completion.tokens[0]

    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        if piece.kind != "reasoning":
            return piece
        opener = self.opener if sequence.generated == 1 else ""
        return piece._replace(kind="content", text=opener + piece.text)


class ThinkBlockInContent(NoReasoningParser):
    """MiniMax's parser puts the template's opening tag back, and leaves the block in `content`."""

    opener = "<think>"


class ChannelHeaders(Behaviour):
    """gpt-oss names each channel in a header. The parser drops a whole header, and returns a cut one as content."""

    _ANALYSIS = ("<|channel|>", "analysis", "<|message|>")
    _FINAL = ("<|start|>", "assistant", "<|channel|>", "final", "<|message|>")

    def on_prefill_done(self, sequence: Sequence) -> None:
        thoughts, tokens = edits.thinking(sequence), sequence.completion.tokens
        if not thoughts or sequence.completion.endless:
            return
        limit = sequence.params.max_tokens
        opening = [*self._header(self._ANALYSIS, limit), *(token for token in thoughts if token.text), HIDDEN]
        tokens[: len(thoughts)] = [*opening, *self._header(self._FINAL, limit - len(opening))]

    def _header(self, texts: tuple[str, ...], room: int) -> list[Token]:
        if room < len(texts):
            return [Token(text) for text in texts]
        return [HIDDEN] * len(texts)


class LimitOnAnswer(Behaviour):
    """On SiliconFlow, the reasoning has a budget of its own."""

    def on_prefill_done(self, sequence: Sequence) -> None:
        params = sequence.params
        room = self.engine.settings.context - params.prompt_tokens
        limit = params.max_tokens + len(edits.thinking(sequence))
        sequence.params = replace(params, max_tokens=min(limit, room))


class NeedsPastReasoning(Behaviour):
    """Hosted Kimi and DeepSeek refuse a past tool call that comes without the reasoning that led to it."""

    def on_request(self, job: Job) -> bool:
        params = job.params
        if params.thinking and params.calls_without_reasoning:
            raise Refusal(400, "An assistant message with tool calls must include its `reasoning_content`.")
        return True


class UnparsableForcedToken(Behaviour):
    """llama.cpp's parser for gpt-oss fails on a reply that lacks the channel's header."""

    def on_request(self, job: Job) -> bool:
        if job.params.chat and job.params.forced is not None:
            raise Refusal(500, "The generated text could not be parsed in the chat format of this model.")
        return True


# The hooks run in this order: the model thinks, and then the server shows or limits that.
THINKING_HOOKS: dict[str, type[Behaviour]] = {
    "reasoning": Reasoning,
    "slow-reasoning": SlowReasoning,
    "content-parts": HiddenReasoning,
    "unstated-reasoning": UnstatedReasoning,
    "no-reasoning-parser": NoReasoningParser,
    "think-in-content": ThinkBlockInContent,
    "channel-headers": ChannelHeaders,
    "limit-on-answer": LimitOnAnswer,
    "needs-past-reasoning": NeedsPastReasoning,
    "unparsable-forced-token": UnparsableForcedToken,
}
