"""Each check of a single reply, on literal exchanges: guilty ones, innocent ones, and ones that cannot test it."""

import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

from loadchaos.checks.reply.text import repeated_tail
from loadchaos.checks.reply.verdict import CHECKS, judge
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.exchange import Call, Choice, Exchange, Flaw, Logprob, Refusal, Reply, Row, Scores, Usage
from loadchaos.data.json_values import first_flaw, leading_value
from loadchaos.data.op import Expect, Op
from loadchaos.data.vectors import Solo, SoloVectors, key_of, vector_of
from loadchaos.judge.causes import CONNECT, GATEWAY_TIMEOUT
from loadchaos.traffic.marker import marker

ENFORCED = "usage json_object json_schema tools tool_required tool_named strict stop stop_token_ids n logit_bias regex"
ENFORCED += " cache_salt"
BASELINE = Baseline(
    features={name: Feature("enforced") for name in ENFORCED.split()},
    forced_token=7,
    forced_text=" cat",
    more_forced={8: " owl"},
    call_tokens=10,
    habits={"sends-done", "counts-right"},
    constraint_style="structured_outputs",
)
NOTHING_ENFORCED = Baseline()

SCHEMA = {"type": "object", "properties": {"code": {"const": "é7"}, "n": {"minimum": 3}}, "required": ["code"]}
RIGHT = '{"code": "é7"}'
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "save", "parameters": SCHEMA, "strict": True}}]}
REQUIRED = TOOLS | {"tool_choice": "required"}
LOOSE = REQUIRED | {"tools": [{"type": "function", "function": {"name": "save", "parameters": SCHEMA}}]}
FORCED = {"logit_bias": {"7": 100}}
STOP_TOKEN = {"stop_token_ids": [7]}
REGEX = {"structured_outputs": {"regex": "(yes|no)"}}
MARKER = marker(1, 2)
PROSE = "The quick brown fox jumps over one lazy dog near that old mill today."
LONG_JSON = '{"story": "' + " ".join(f"word{number}" for number in range(60))
MODELS_BANGS = "   !\\|}}\n   " + "!" * 32 + "lt...!!!!!!!"
"""pythia-14m wrote this on a healthy vLLM."""


def asking(text):
    return {"messages": [{"role": "user", "content": text}]}


def said(text="Hello there.", finish="stop", *, body=None, tokens=None, prompt=9, calls=(), expect=None, **fields):
    """An exchange with one choice, as a worker has it before the verdict."""
    op = Op(asking("Hi.") | {"max_tokens": 100} | (body or {}), expect=expect or Expect(), tags=fields.pop("tags", ()))
    tokens = tokens if tokens is not None else op.body["max_tokens"] if finish == "length" else len(text.split()) + 1
    choices = {0: Choice(text, fields.pop("reasoning", ""), list(calls), finish)}
    status, chunks, ending = fields.pop("status", 200), fields.pop("chunks", 0), fields.pop("ending", "whole")
    reply = replace(Reply("1", choices, Usage(prompt, tokens, prompt + tokens), done=True), **fields)
    row = Row("1.0.a", 1, "chat", 0, 0, status=status, chunks=chunks, tokens=tokens, prompt_tokens=prompt)
    return Exchange(op, row, reply, ending)


def with_tokens(**fields):
    return said(choices={0: Choice("Hello there.", finish="stop", **fields)})


def refused(status, message="Oops", **fields):
    return said(status=status, error=Refusal(message, status), choices={}, usage=None, **fields)


def called(arguments, finish="tool_calls", *, name="save", body=REQUIRED, tokens=20):
    return said("", finish, body=body, tokens=tokens, calls=[Call("c1", name, arguments)])


def thought(tokens):
    """A forced call that met its limit of 100 tokens, of which these were reasoning."""
    return said("", "length", body=REQUIRED, reasoning=PROSE * 2, usage=Usage(9, 100, 109, tokens))


def cut_after_thinking(whole_tokens, reasoning=PROSE * 10, text="word " * 24):
    """A forced call that met its limit of 100 tokens, after the uncut reply. Usage does not state the reasoning."""
    call = Call("1", "f", '{"text": "' + text + '"}')
    whole = said("", "tool_calls", body=REQUIRED, reasoning=PROSE * 10, calls=[call], tokens=whole_tokens)
    return after(whole, said("", "length", body=REQUIRED, reasoning=reasoning))


def left(text, **fields):
    return said(text, None, ending="left", usage=None, **fields)


def after(first, second):
    """A pair, of which the first has been judged."""
    first.row.outcome, first.row.flagged = "completed", bool(judge(first, BASELINE).symptoms)
    return second, BASELINE, first


def under_new_salt(cached, *, tags=("across-salts",), **body):
    second = said(usage=Usage(200, 3, 203, cached_tokens=cached), body={"cache_salt": "b"} | body, tags=tags)
    second.op = replace(second.op, follows="a")
    return after(said(body={"cache_salt": "a"}), second)


def at_limit(ids, finish="stop", **body):
    choice = Choice("Hello there.", finish=finish, token_ids=ids)
    return said(choices={0: choice}, body={"max_tokens": 3} | body)


def counted_both_ways(streamed_tokens, whole_tokens, *, streams_first=True):
    body = asking(PROSE * 10)
    pair = [said(body=body | {"stream": True}, prompt=streamed_tokens), said(body=body, prompt=whole_tokens)]
    return after(*pair) if streams_first else after(*reversed(pair))


def with_past_call(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "save", "arguments": arguments}}
    return {"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "tool_calls": [call]}]}


def streamed(text, **fields):
    return said(text, body={"stream": True}, **fields)


def stop_pair(text, finish="length", stop=STOP_TOKEN):
    formatted = said(text, finish, body=stop | {"response_format": {"type": "json_object"}})
    return after(formatted, said("Done", body=stop))


def like_twin(same, text="4821", *, shift=0.0, token="4821", twin="4821", logprobs=True):
    """A pair whose replies are one token. The twin's is 4821, at a logprob that the other has `shift` lower."""
    pair = (
        said(twin, tokens=2, body=asking("Say 4821.")),
        said(text, tokens=2, body=asking("Say 4821."), expect=Expect(same=same, within=float(same == "logprobs"))),
    )
    for made, chosen, top in zip(pair, ("4821", token), (-0.1, -0.1 - shift), strict=True) if logprobs else ():
        listed = (Logprob("4821", top), Logprob("x", -9))
        made.reply.first.logprobs = [Logprob(chosen, top if chosen == "4821" else -9, listed)]
    return after(*pair)


def on_messages(exchange):
    return replace(exchange, op=replace(exchange.op, api="messages"))


def chained(prompt):
    """The second link of a chain, whose first had a prompt of 100 tokens."""
    first, second = said(prompt=100), said(prompt=prompt)
    first.op = Op({"input": "Hi."}, "a", "responses")
    second.op = Op({"input": "Go on.", "previous_response_id": "1"}, "b", "responses", continues="a")
    return after(first, second)


EAST, NORTH = [1, 0], [0, 1]
SOLOS = {key_of(text): Solo(vector_of(0, values), 3) for text, values in (("east", EAST), ("north", NORTH))}


def embedded(*vectors, indexes=(0, 1), tokens=6, **body):
    op = Op({"input": ["east", "north"]} | body, api="embeddings")
    reply = Reply(vectors=[vector_of(*each) for each in zip(indexes, vectors, strict=False)])
    solo = SoloVectors(2, is_unit=True, by_text=SOLOS, tolerance=0.05, adds_tokens=True)
    return Exchange(op, Row("1.0.a", 1, "w", 0, 0, status=200, prompt_tokens=tokens), reply), Baseline(vectors=solo)


MARKUP = (
    "<|begin_of_text|>", "<|START_ACTION|>", "<seed:tool_call>", "<longcat_tool_call>", "◁think▷", "<start_of_turn>",
    "<bos>", "<｜begin▁of▁sentence｜>", "<｜GCML｜invoke", "<|turn>", "<ifm|arg_key>", "<function_calls>", "[INST]",
)  # fmt: skip
CONTROL_TOKENS = ("<s>", "<|begin_of_text|>", "<|im_start|>", "<bos>", "<｜begin▁of▁sentence｜>", "[gMASK]")
DECLINED = {0: Choice(finish="stop", refusal=PROSE * 2)}
PASSED, UNTESTED = "passed", "untested"
INVALID = Expect(invalid=True)
ENDED = Choice("a", finish="stop")

TABLE = {
    "Valid requests are answered without an error": [
        (refused(500, "Engine 17 died"), "server-error Engine … died certain"),
        (refused(504), f"server-error {GATEWAY_TIMEOUT} certain"),
        (refused(400, "Bad"), "server-error refused Bad control"),
        (refused(400, "over the context length"), "server-error too-long hint"),
        (refused(503, chunks=3), "server-error HTTP 503: Oops certain"),
        (said(status=0, ending="refused", choices={}), f"server-error {CONNECT} certain"),
        (said(finish="abort"), "server-error abort certain"),
        (said(), PASSED),
        (refused(429), UNTESTED),
        *((refused(status), UNTESTED) for status in (401, 402, 408)),
        (refused(408, chunks=3), "server-error HTTP 408: Oops certain"),
        (refused(400, "over the context length", expect=Expect(may_refuse="too-long")), UNTESTED),
        (refused(400, "max_tokens must be at least 1, got 0.", expect=Expect(may_refuse="too-long")), UNTESTED),
        (refused(400, "it takes at most 1024 (`--max-model-len`)", expect=Expect(may_refuse="too-long")), UNTESTED),
        (refused(409, expect=Expect(may_refuse="any")), UNTESTED),
        (said(status=0, ending="local", choices={}), UNTESTED),
        (left("Hel"), UNTESTED),
    ],
    "Replies are not cut off": [
        (said("Hel", None, ending="cut"), "stream-cut cut certain"),
        (said("no " * 31, None), "stream-cut loop hint"),
        (said(), PASSED),
        (left("Hel"), UNTESTED),
    ],
    "Responses keep to the API's wire format": [
        (said(flaws=[Flaw("id-changed", "a, then b")]), "protocol id-changed certain"),
        (left("", choices={}, flaws=[Flaw("not-json", "{")]), "protocol not-json certain"),
        (said(choices={}), "protocol no-choices certain"),
        (said(choices={0: ENDED, 1: Choice("b")}), "protocol choice-unfinished certain"),
        (called(RIGHT, None), "protocol call-unfinished hint"),
        (said(body={"n": 2}, choices={0: ENDED, 1: ENDED}, flaws=[Flaw("id-changed", "")]), PASSED),
        (refused(429), UNTESTED),
    ],
    "Invalid requests get a 4xx, not a 5xx": [
        (refused(500, expect=INVALID), "server-error invalid hint"),
        (refused(400, expect=INVALID), PASSED),
        (refused(401, expect=INVALID), UNTESTED),
        (refused(503, expect=INVALID), UNTESTED),
        (said(), UNTESTED),
    ],
    "No reply holds text from another request": [
        (said(f"See {MARKER}."), "cross-talk marker certain"),
        (left("", reasoning=f"See {MARKER}."), "cross-talk marker certain"),
        (said(f"See {MARKER}.", body=asking(MARKER)), PASSED),
        (said(f"See {MARKER[:-2]}zz."), PASSED),
        (left(""), UNTESTED),
    ],
    "Sampling settings stay with their own request": [
        (said("A cat cat cat cat."), "cross-talk bias certain"),
        (said(" cat dog", "length", body=FORCED | {"max_tokens": 2}), "cross-talk unforced certain"),
        (said("A cat cat cat cat.", body=asking("Say cat.")), PASSED),
        (said("cat cat", "length", body=FORCED | {"max_tokens": 2}), PASSED),
        (said(" cat dog", body=FORCED | {"frequency_penalty": 2}), PASSED),
        (said(" owl" * 4, "length", body={"logit_bias": {"8": 100}, "max_tokens": 4}), PASSED),
        (said(" owl cat", "length", body={"logit_bias": {"8": 100}, "max_tokens": 2}), "cross-talk unforced certain"),
        (said("An owl owl owl owl."), "cross-talk bias certain"),
        (said("An owl owl owl owl.", body={"logit_bias": {"7": -100}}), "cross-talk bias certain"),
        (said(" owl" * 4, body=FORCED | {"stop": [" cat cat"]}), "cross-talk bias certain"),
        (said(" owl" * 4, body={"logit_bias": {"99": 100}}), UNTESTED),
        ((said(), NOTHING_ENFORCED), UNTESTED),
    ],
    "Text does not loop or turn to garbage": [
        (said("Well" + "!" * 24, tokens=25), "degenerate bangs control"),
        (left("Well" + "!" * 24), "degenerate bangs control"),
        (said("!" * 8, body=FORMAT, tokens=8), "degenerate bangs certain"),
        (said("Well" + "!" * 24, tokens=4), "degenerate exclaims control"),
        (said(MODELS_BANGS, "length", body={"max_tokens": 48}), "degenerate exclaims control"),
        (said(" cat!!!", "length", body=FORCED | {"max_tokens": 4}), "degenerate bangs certain"),
        (said("and so on " * 30, "length"), "degenerate loop control"),
        (left("Hi" + "\n" * 48), "degenerate blanks control"),
        (said("да ναι כן 是"), "degenerate salad control"),
        (said("Well" + "!" * 23), PASSED),
        (said("and so on " * 30), PASSED),
        (said("and so on " * 30, "length", body={"ignore_eos": True}), PASSED),
        (said("да ναι כן 是", body=asking("да?")), PASSED),
        (said("!" * 30, body={"logit_bias": {"0": 50}}), UNTESTED),
    ],
    "Multi-byte characters arrive whole": [
        (said("caf\ufffd au lait"), "bad-encoding replaced control"),
        (said(flaws=[Flaw("encoding", r"\xc3")]), "bad-encoding encoding certain"),
        (said('{"code": "\ufffd7"}', body=FORMAT), "bad-encoding replaced certain"),
        (called('{"code": "\ufffd7"}'), "bad-encoding replaced certain"),
        (said("caf\ufffd"), PASSED),
        (left(""), UNTESTED),
    ],
    "Tool and reasoning markup stays out of the text": [
        (said("<tool_call>{}"), "markup-leak content control"),
        ((said("<think>Hm</think>Hi."), Baseline(habits={"thinks-aloud"})), PASSED),
        *((said(f"Hi {each}"), "markup-leak content control") for each in MARKUP),
        ((said("<think>Hm</think><|im_end|>"), Baseline(habits={"thinks-aloud"})), "markup-leak content control"),
        (said("If a <b or a | b, see <em>[NOTE]</em>."), PASSED),
        (said("<think>", body=asking("Write <think>.")), PASSED),
        (said("<tool_call>{", "length", body=TOOLS), PASSED),
        *((said(f"Hi {each} there", "length", body=TOOLS), "markup-leak content control") for each in CONTROL_TOKENS),
        (said("Hi <s> there <bos> again", body=asking("What is <s>?")), "markup-leak content control"),
        (said("Hi <s> there", body=asking("What is <s>?")), PASSED),
        (said("It was <s>ten</s> five", "length", body=TOOLS), PASSED),
        (said("Hi <s> there", "length", body=TOOLS | {"skip_special_tokens": False}), UNTESTED),
        (said("Hi <s> there", "length", body={"ignore_eos": True}), UNTESTED),
    ],
    "Generation ends at a stop string": [
        (said(PROSE, body={"stop": "fox"}), "runaway stop certain"),
        (said("The quick brown foxes", body={"stop": ["fox"]}), PASSED),
        (said("The quick", "length", body={"stop": ["fox"]}), UNTESTED),
        (said(PROSE, body={"stop": ["fox"], "min_tokens": 50}), UNTESTED),
        ((said(PROSE, body={"stop": ["fox"]}), NOTHING_ENFORCED), UNTESTED),
        (said(PROSE), UNTESTED),
    ],
    "Generation ends at a stop token": [
        (said(" cat" * 3, body=FORCED | STOP_TOKEN), "runaway stop-token certain"),
        (said(" cat", body=FORCED | STOP_TOKEN), PASSED),
        (said(" cat" * 3, body=FORCED | STOP_TOKEN | {"ignore_eos": True}), UNTESTED),
        (said(body={"stop_token_ids": [8]}), UNTESTED),
    ],
    "Generation ends when the JSON value is finished": [
        (said(RIGHT + " And more", body=FORMAT), "runaway json certain"),
        (said(RIGHT + " " * 64, "length", body=FORMAT), "runaway json certain"),
        (said(RIGHT + "\n\n", body=FORMAT), PASSED),
        (said(RIGHT + " And more", body=FORMAT | {"ignore_eos": True}), UNTESTED),
    ],
    "Structured output is JSON that fits its schema": [
        (said("Sure!", body=FORMAT), "bad-json not-json certain"),
        (said('{"code": ', body=FORMAT), "bad-json not-json certain"),
        (said('{"co{"code": "', "length", body=FORMAT), "bad-json not-json certain"),
        (said("", body=FORMAT, reasoning="Hm."), "bad-json not-json control"),
        (said('{"code": "8"}', body=FORMAT), "bad-json schema certain"),
        (said('{"code": "é7", "n": 1}', body=FORMAT), "bad-json keyword control"),
        (said(RIGHT, body=FORMAT), PASSED),
        (said('{"code": ', "length", body=FORMAT | {"max_tokens": 4}), UNTESTED),
        ((said("Sure!", body=FORMAT), NOTHING_ENFORCED), UNTESTED),
        (left('{"code": ', body=FORMAT), UNTESTED),
    ],
    "Text obeys its regex, choice or grammar": [
        (said("maybe", body=REGEX), "bad-json regex certain"),
        (said(" yes\n", body=REGEX), PASSED),
        (said("ye", "length", body=REGEX | {"max_tokens": 1}), UNTESTED),
        (said("maybe", body={"guided_regex": "(yes|no)"}), UNTESTED),
    ],
    "A tool call that is forced or announced arrives": [
        (said(body=REQUIRED), "bad-tool-call missing certain"),
        (said("", "tool_calls", body=TOOLS), "bad-tool-call missing certain"),
        (said("", body=REQUIRED, reasoning="Hm."), "bad-tool-call missing control"),
        (called(RIGHT), PASSED),
        (said(body=TOOLS), UNTESTED),
        ((said(body=REQUIRED), NOTHING_ENFORCED), UNTESTED),
    ],
    "Tool calls name an offered tool and fit its schema": [
        (called("", body={"tools": [{"type": "function", "function": {"name": "save"}}]}),
         "bad-tool-call no-arguments hint"),
        (called(RIGHT, name="load"), "bad-tool-call name certain"),
        (called(RIGHT, name="load", body=TOOLS), "bad-tool-call name control"),
        (called(""), "bad-tool-call empty certain"),
        (called("{}", tokens=14), "bad-tool-call schema certain"),
        (called("{}", body=TOOLS, tokens=14), "bad-tool-call unforced-schema control"),
        (called('{"code": "'), "bad-tool-call not-json certain"),
        (called(RIGHT * 2, body=TOOLS), "bad-tool-call merged certain"),
        (said("", body=TOOLS, tokens=20, calls=[Call("c", "save", RIGHT)] * 2), "bad-tool-call same-id certain"),
        *((called(rest, tokens=100), "bad-tool-call cut certain") for rest in ("", "{}", '{"code": "')),
        (called('{"code": "é"}', "length", tokens=100), "bad-tool-call closed hint"),
        (called("{}", body=LOOSE | {"stream": True}, tokens=40), "bad-tool-call empty certain"),
        (called("{}", body=LOOSE, tokens=40), "bad-tool-call unforced-schema control"),
        (called("{}", body=LOOSE | {"stream": True}, tokens=14), "bad-tool-call unforced-schema control"),
        (called('{"code": "é"}', "length", body=LOOSE, tokens=100), PASSED),
        (called(RIGHT, tokens=100), PASSED),
        (called("{}", "length", tokens=100), PASSED),
        (called('{"code": "', "length", tokens=100), UNTESTED),
    ],
    "Replies meet the profile's `expect`": [
        (said(expect=Expect(contains="42")), "slo expect.contains (chat) certain"),
        (said(expect=Expect(regex=r"\d")), "slo expect.regex (chat) certain"),
        (said("{}", expect=Expect(schema=SCHEMA)), "slo expect.schema (chat) certain"),
        (said(expect=Expect(finish_reason="length")), "slo expect.finish_reason (chat) certain"),
        (said(expect=Expect(status=400)), "slo expect.status (chat) certain"),
        (said("It is 42.", expect=Expect(contains="42", status=200)), PASSED),
        (refused(500, expect=Expect(status=500)), PASSED),
        (refused(429, expect=Expect(status=200)), UNTESTED),
        (left("It is", expect=Expect(contains="42")), UNTESTED),
        (said(), UNTESTED),
    ],
    "Logprobs are at most 0, agree with `usage`, and spell the text": [
        (with_tokens(scores=Scores(3, "Hello there.", highest=3.5)), "protocol logprob-positive certain"),
        (with_tokens(scores=Scores(3, "Hello there.")), PASSED),
        (said(), UNTESTED),
    ],
    "Token ids agree with `usage` and with the text": [
        (with_tokens(token_ids=[5]), "protocol token-ids certain"),
        (with_tokens(token_ids=[5, 6]), "protocol token-ids certain"),
        (with_tokens(token_ids=[5, 6, 7, 8]), "protocol token-ids certain"),
        (said(choices=at_limit([5, 6, 7]).reply.choices, prompt_ids=[1] * 8), "protocol token-ids certain"),
        (said(choices=at_limit([5, 6, 7]).reply.choices, prompt_ids=[1] * 9), PASSED),
        (at_limit([5, 6], stop=["!"]), PASSED),
        (with_tokens(token_ids=[5, 6, 7]), PASSED),
        (said(), UNTESTED),
    ],
    "A reply that its limit cut does not say `stop`": [
        (at_limit([5, 6, 5]), "protocol stop-at-limit certain"),
        (at_limit([5, 6, 5], "length"), PASSED),
        (at_limit([5, 6, 2]), PASSED),
        (at_limit([5, 6, 5], stop=["x"]), UNTESTED),
        (at_limit([5, 6, 5], max_tokens=4), UNTESTED),
    ],
    "No cached prefix is shared across salts": [
        (under_new_salt(192), "cross-talk salt certain"),
        (under_new_salt(16), PASSED),
        (under_new_salt(None), PASSED),
        (under_new_salt(192, tags=()), UNTESTED),
        ((under_new_salt(192)[0], NOTHING_ENFORCED, under_new_salt(192)[2]), UNTESTED),
    ],
    "Token counts in `usage` add up": [
        (said(usage=None), "protocol usage-missing certain"),
        (said(usage=Usage(9, 3, 11)), "protocol usage-sum certain"),
        (said(PROSE, tokens=2), "protocol usage-low certain"),
        (said(" cat" * 5, "length", body=FORCED | {"max_tokens": 4}), "protocol usage-low certain"),
        ((said(usage=Usage(9, 3, 50)), Baseline(reasoning_tokens=256)), PASSED),
        (said(usage=Usage(9, 3, 50, reasoning_tokens=38)), PASSED),
        (said(PROSE, tokens=2, body={"echo": True}), PASSED),
        (streamed("Hello.", usage=None), UNTESTED),
    ],
    "Replies end at `max_tokens`, no later and no sooner": [
        (said(PROSE, "length", body={"max_tokens": 12}, tokens=14), "runaway max-tokens certain"),
        (said(PROSE, None, ending="flood", flaws=[Flaw("endless", "no end")]), "runaway endless certain"),
        (said(PROSE, "length", tokens=14), "protocol early-length control"),
        (said(PROSE, "length", body={"max_tokens": 13}, tokens=14), PASSED),
        (said(PROSE, "length", usage=Usage(9, 14, 109, reasoning_tokens=86)), PASSED),
        (said(PROSE, "length", usage=Usage(9, 400, 409, reasoning_tokens=300)), PASSED),
        (said(PROSE, "length", tokens=14, prompt=2000), PASSED),
        (said(), UNTESTED),
    ],
    "Every token that is counted is delivered": [
        (said("", tokens=9), "lost-output all certain"),
        (said("", tokens=1), "degenerate empty control"),
        (said("Hi.", tokens=20), "lost-output part certain"),
        (said(" word" * 30, tokens=90), "lost-output part control"),
        (said('{"a', "length", body=FORMAT | {"max_tokens": 48}, tokens=48), "lost-output part control"),
        (said("", "length", body=FORMAT | {"max_tokens": 48}, tokens=48), "lost-output all control"),
        (said(" cat" * 3, "length", body=FORCED | {"max_tokens": 4}), "lost-output part certain"),
        (said(" cat" * 3, body=FORCED, tokens=3), "stream-cut invented-stop control"),
        (said("", "length", body=REQUIRED), "lost-output cut-call not streamed certain"),
        (said("Sure.", "length", body=REQUIRED), "lost-output cut-call not streamed certain"),
        (thought(50), "lost-output cut-call not streamed certain"),
        (thought(95), PASSED),
        (cut_after_thinking(104), "lost-output cut-call not streamed certain"),
        (cut_after_thinking(118), PASSED),
        (cut_after_thinking(104, text="a-b-" * 24), PASSED),
        (cut_after_thinking(104, reasoning=PROSE * 11), PASSED),
        *((said(body=body, choices=DECLINED, tokens=28), PASSED) for body in ({}, FORMAT, REQUIRED, REGEX)),
        (said("Hi.", reasoning="A summary.", usage=Usage(9, 90, 99, reasoning_tokens=88)), PASSED),
        (said(" word" * 30, tokens=90, chunks=90), PASSED),
        *((said(unit * 30, tokens=len(unit.encode()) * 30), PASSED) for unit in (" \t", " \n", " 7", " é", "YU", "yu")),
        (said("", "length", body=REQUIRED | {"max_tokens": 12}), UNTESTED),
        (said("Hi.", usage=Usage(9, 90, 99, reasoning_tokens=88)), UNTESTED),
        (said("Hi.", tokens=90, body={"reasoning_effort": "high"}), UNTESTED),
    ],
    "Every choice comes, and ends as the API says": [
        (said(body={"n": 2}), "protocol index certain"),
        (said(finish="done"), "protocol finish certain"),
        (streamed("Hello.", done=False), "protocol no-done certain"),
        ((said(body={"n": 2}), NOTHING_ENFORCED), PASSED),
        ((streamed("Hello.", done=False), NOTHING_ENFORCED), PASSED),
        (left("Hel"), UNTESTED),
    ],
    "A streamed reply agrees with the same reply not streamed": [
        (after(streamed(PROSE), said(PROSE, prompt=10)), "protocol pair-prompt hint"),
        (counted_both_ways(22, 180), "protocol pair-prompt certain"),
        (counted_both_ways(9000, 180, streams_first=False), "protocol pair-prompt certain"),
        (counted_both_ways(130, 900), "protocol pair-prompt hint"),  # An estimate may leave out the tools.
        (counted_both_ways(22, 180, streams_first=False), "protocol pair-prompt hint"),  # The rest may be cached.
        (after(said(PROSE, tokens=15), streamed(PROSE[10:], tokens=15)), "lost-output part certain"),
        (after(said("Un café au lait."), streamed("Un caf\ufffd au lait.")), "bad-encoding replaced certain"),
        (after(streamed("Un caf\ufffd au lait."), said("Un café au lait.")), "bad-encoding replaced certain"),
        (after(streamed(PROSE), said("Another answer altogether.")), PASSED),
        (after(streamed("!" * 30), said(PROSE, prompt=10)), UNTESTED),
        (said(), UNTESTED),
    ],
    "The arguments of past tool calls reach the prompt": [
        (after(said(body=with_past_call("{}")), said(body=with_past_call(RIGHT))), "protocol history hint"),
        (after(said(body=with_past_call("{}")), said(body=with_past_call(RIGHT), prompt=14)), PASSED),
        (after(said(), said(body={"temperature": 0})), UNTESTED),
    ],
    "Stop tokens still work under `response_format`": [
        (stop_pair(LONG_JSON), "runaway pair hint"),
        (stop_pair(RIGHT + " " * 20, stop=FORCED | STOP_TOKEN), "runaway pair hint"),
        (stop_pair(RIGHT, "stop"), PASSED),
        *((stop_pair(text), UNTESTED) for text in ("", '{"season": "green",', RIGHT, RIGHT + "\n")),
        (stop_pair(LONG_JSON, stop=FORCED | STOP_TOKEN), UNTESTED),
    ],
    "A step is computed as its twin was": [
        (like_twin("logprobs", shift=1.5), "corruption logprobs certain"),
        (like_twin("sampling", "x", token="x"), "corruption sampling certain"),
        (like_twin("penalties", "x", token="x"), "corruption penalties certain"),
        (like_twin("penalties"), PASSED),
        (like_twin("penalties", "x", logprobs=False), UNTESTED),
        (like_twin("detokenizer", "48 21"), "corruption detokenizer certain"),
        (like_twin("seed", "x", token="x"), "corruption seed certain"),
        (like_twin("facts", "4899", logprobs=False), "corruption facts certain"),
        (like_twin("text", "It is 4821", logprobs=False), "corruption text certain"),
        *((like_twin(same), PASSED) for same in ("logprobs", "sampling", "detokenizer", "seed", "facts", "text")),
        (like_twin("logprobs", shift=0.9), PASSED),
        (like_twin("facts", "It is 4821", logprobs=False), PASSED),
        (like_twin("logprobs", logprobs=False), UNTESTED),
        (like_twin("detokenizer", "x", token="x"), UNTESTED),
        (like_twin("seed", "x", token="x", shift=0.3), UNTESTED),
        (like_twin("facts", twin="9999", logprobs=False), UNTESTED),
        (like_twin("", shift=1.5), UNTESTED),
    ],
    "A request that continues a stored reply gets that history, and no other": [
        (chained(12), "lost-output chain certain"),
        (chained(400), "cross-talk chain certain"),
        (chained(115), PASSED),
        (chained(0), UNTESTED),
    ],
    "One conversation gets the same prompt, calls and ending through two APIs": [
        (after(said(prompt=90), on_messages(said(prompt=20))), "protocol apis-prompt certain"),
        (after(said("So", "length", body={"max_tokens": 2}), on_messages(said("So"))), "protocol apis-ending certain"),
        (after(called(RIGHT), on_messages(said("", tokens=20, reasoning=PROSE))), "bad-tool-call apis-calls certain"),
        (after(said(prompt=90), on_messages(said("Other words.", prompt=80))), PASSED),
        (after(said(), said()), UNTESTED),
    ],
    "Each input gets one vector, of the model's size": [
        (embedded(EAST, NORTH, indexes=(0, 0)), "protocol vector-index certain"),
        (embedded(EAST), "protocol vector-index certain"),
        (embedded(EAST, [0, 1, 0]), "protocol vector-size certain"),
        (embedded(NORTH, EAST, indexes=(1, 0)), PASSED),
        (embedded([1], [1], dimensions=1), PASSED),
        (said(), UNTESTED),
    ],
    "Vectors are finite, not zero, and as long as at the start": [
        (embedded(EAST, [float("nan"), 1]), "degenerate vector-values certain"),
        (embedded(EAST, [0, 0]), "degenerate vector-values certain"),
        (embedded(EAST, [0, 3]), "degenerate vector-norm certain"),
        (embedded(EAST, NORTH), PASSED),
        (said(), UNTESTED),
    ],
    "A vector under load matches its own text's solo vector": [
        (embedded(NORTH, EAST), "cross-talk other-vector certain"),
        (embedded(EAST, [-0.6, 0.8]), "corruption vector certain"),
        (embedded(EAST, [0.02, 1]), PASSED),
        (embedded(NORTH, EAST, input=["new", "newer"]), UNTESTED),
        (embedded(NORTH, EAST, task="query"), UNTESTED),
    ],
    "A batch of texts counts the tokens that they count alone": [
        (embedded(EAST, NORTH, tokens=3), "protocol vector-tokens hint"),
        (embedded(EAST, NORTH), PASSED),
        (embedded(EAST, NORTH, input=["east", "new"]), UNTESTED),
    ],
}  # fmt: skip
ROWS = [
    pytest.param(name, given if isinstance(given, tuple) else (given, BASELINE), wanted, id=f"{name}: {wanted}")
    for name, rows in TABLE.items()
    for given, wanted in rows
]


@pytest.mark.parametrize(("name", "given", "wanted"), ROWS)
def test_a_check(name, given, wanted):
    judgement = judge(*given)
    symptoms = [f"{each.code} {each.cause} {each.confidence}" for each in judgement.symptoms]
    assert symptoms == ([] if wanted in (PASSED, UNTESTED) else [wanted])
    assert (name in judgement.checked) == (wanted != UNTESTED)
    assert len(set(judgement.checked)) == len(judgement.checked)


@pytest.mark.parametrize(("streamed_tokens", "confidence"), [(60, "certain"), (150, "hint")])
def test_an_estimate_grows_with_the_prompt(streamed_tokens, confidence):
    second, baseline, first = counted_both_ways(streamed_tokens, 175)
    baseline = replace(baseline, prompt_tokens={"chat": 60, "chat, not streamed": 40})
    assert [symptom.confidence for symptom in judge(second, baseline, first).symptoms] == [confidence]


def test_a_stored_exchange_gets_the_same_verdict():
    for row in ROWS:
        live, *rest = row.values[1]
        judgement = judge(live, *rest)
        stored = msgspec.json.decode(msgspec.json.encode(live), type=Exchange)
        stored.row.outcome, stored.row.judged = judgement.outcome, judgement.judged
        stored.row.flagged = bool(judgement.symptoms)
        assert judge(stored, *rest) == judgement, row.id


def test_every_check_has_guilty_and_innocent_cases():
    assert sorted(TABLE) == sorted(check.name for check in CHECKS)
    for check in CHECKS:
        verdicts = {wanted.split()[0] for _, wanted in TABLE[check.name]}
        assert {check.code, PASSED, UNTESTED} <= verdicts, check.name


@pytest.mark.parametrize(
    ("exchange", "outcome", "judged"),
    [
        (said(), "completed", True),
        (said('{"code": ', "length", body=FORMAT | {"max_tokens": 4}), "completed", False),
        (said("", "length", reasoning="Hm", body={"max_tokens": 1}), "completed", False),
        (left("Hel"), "cancelled", False),
        (refused(429), "shed", False),
        (refused(408), "shed", False),
        (refused(400, expect=INVALID), "completed", True),
        (refused(400, expect=INVALID, tags=("overlong",)), "completed", False),
        (refused(400, "too long", expect=Expect(may_refuse="too-long")), "completed", False),
        (refused(429, expect=Expect(status=429)), "completed", True),
        (refused(500), "failed", False),
        (said(expect=Expect(status=400)), "completed", False),
    ],
)
def test_how_an_exchange_is_counted(exchange, outcome, judged):
    judgement = judge(exchange, BASELINE)
    assert (judgement.outcome, judgement.judged) == (outcome, judged)


@pytest.mark.parametrize(
    ("text", "unit"), [("", ""), ("a", ""), ("aaa", "a"), ("x abab ab ab ab", " ab"), ("abaabaaba", "aba"), (PROSE, "")]
)
def test_the_unit_that_a_text_ends_by_repeating(text, unit):
    assert repeated_tail(text, 3) == unit


@pytest.mark.parametrize(
    ("exchange", "causes"),
    [
        (said(f"See {MARKER}.", usage=Usage(9, 3, 11)), "marker usage-sum"),
        (said(f"See {MARKER}.", flaws=[Flaw("id-changed", "")]), "id-changed marker"),
        (said(PROSE, "length", tokens=15, body={"max_tokens": 64}), "early-length"),
        (said(PROSE, "length", tokens=15, body={"max_tokens": 64}, flaws=[Flaw("cut-item", "")]), "cut-item"),
        (said(f"See {MARKER}", None, ending="cut"), "cut marker"),
        (said(f"See {MARKER}", None, chunks=2, error=Refusal("Oops", 500)), "Oops marker"),
        (said("Sure!", "done", body=FORMAT), "not-json finish"),
        (said(PROSE + "<|im_end|>", body={"stop": "fox", "max_tokens": 5}), "stop max-tokens content"),
        (said("", body=REQUIRED, tokens=9, calls=[Call("a", "load", RIGHT), Call("b", "save", "")]), "name empty"),
        (said(f"See {MARKER}.", body=FORMAT), "marker"),
        (said("!" * 30, tokens=30, body=REQUIRED | asking(MARKER), expect=Expect(contains="42")), "bangs"),
        (said('{"code": ', body=FORMAT, tokens=40, flaws=[Flaw("not-json", "{")]), "not-json"),
    ],
)
def test_each_fault_is_reported_and_its_effects_are_not(exchange, causes):
    assert [each.cause for each in judge(exchange, BASELINE).symptoms] == causes.split()


@pytest.mark.parametrize(
    ("exchange", "mark"),
    [
        (called('{"n": 7, "code" :"8"}'), '"code" :"8"'),
        (called('{"n": 7}'), '{"n": 7}'),
        (called('{"code": "é7", "n": 1}', body=TOOLS), '"n": 1'),
        (called(""), "save"),
        (said("No call.", body=REQUIRED), "No call."),
        (said("", "tool_calls", body=TOOLS), "tool_calls"),
        (said(' {"a": [1, {"code": 2}],\n "code": "\\u0038"}', body=FORMAT), '"code": "\\u0038"'),
    ],
)
def test_the_offending_text_is_marked(exchange, mark):
    assert [each.mark for each in judge(exchange, BASELINE).symptoms] == [mark]


def test_each_model_is_judged_by_its_own_baseline():
    baseline = replace(BASELINE, model="a", models=["a", "b", "c", "d"], adapters=["d"], others={"b": NOTHING_ENFORCED})
    blamed = [name for name in "abcd" if judge(said("Sure!", body=FORMAT | {"model": name}), baseline).symptoms]
    assert blamed == ["a", "d"]


def test_a_prompt_with_two_lengths_is_an_error_unless_the_server_always_counts_so():
    def confidence(whole, **second):
        baseline = replace(BASELINE, prompt_tokens={"chat": 20, "chat, not streamed": whole})
        exchange, _, twin = after(streamed(PROSE), said(PROSE, prompt=5, **second))
        return [each.confidence for each in judge(exchange, baseline, twin).symptoms]

    assert (confidence(20), confidence(23)) == (["certain"], ["hint"])
    assert confidence(20, usage=Usage(5, 14, 19, cached_tokens=4)) == ["hint"]


def test_judging_imports_nothing_but_the_validator():
    """An import fails when no file descriptor is left."""
    code = (
        "import sys; from loadchaos.data.json_values import *; import_validator(); before = set(sys.modules);"
        "assert misfit({'a': 1.5}, {'properties': {'a': {'const': 2}}}); assert set(sys.modules) == before"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_reply_that_is_cut_in_an_opening_code_fence_is_not_bad_json():
    def codes(text, finish):
        reply = said(text, finish, body=FORMAT | {"max_tokens": 1 if finish == "length" else 9}, tokens=1)
        return [each.code for each in judge(reply, BASELINE).symptoms]

    assert codes("```", "length") == []
    assert codes("```", "stop") == codes("Sure", "length") == ["bad-json"]


def test_json_that_is_cut_anywhere_has_no_flaw():
    text = ' {"a\\"b": [-1.5e+10, true, null, {}], "c": "\\ud83d\\ude00 \\n\té", "d": false}'
    assert leading_value(text)
    assert {first_flaw(text[:length]) for length in range(len(text) + 1)} == {None}
    assert [first_flaw(each) for each in ('{"a": 1{"', '{"a"{', "[1,, 2")] == [7, 4, 3]


@pytest.mark.parametrize(("status", "codes"), [(400, ["slo", "server-error"]), (500, ["server-error"])])
def test_a_failure_that_expect_status_rules_out_is_always_an_error(status, codes):
    symptoms = judge(refused(status, "No.", expect=Expect(status=200)), BASELINE).symptoms
    assert [each.code for each in symptoms] == codes
    assert symptoms[0].confidence == "certain"
