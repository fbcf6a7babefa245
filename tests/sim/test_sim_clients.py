"""The vendors' own clients read Messages, Responses and embeddings from a simulator on loopback."""

import json
import math

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
GREEDY = {"model": "sim", "extra_body": {"temperature": 0}}
EVENT = TypeAdapter(ResponseStreamEvent)


def user(text):
    return [{"role": "user", "content": text}]


def test_the_three_apis_give_one_answer_streamed_and_whole(sim):
    chat = sim.chat("Tell me of 河流.", temperature=0)
    expected = (chat.choices[0].message.content, chat.usage.prompt_tokens, chat.usage.completion_tokens)

    ask = {"messages": user("Tell me of 河流."), "max_tokens": 500, **GREEDY}
    with sim.anthropic.messages.stream(**ask) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, sim.anthropic.messages.create(**ask)):
        prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert (message.content[0].text, prompt_tokens, message.usage.output_tokens) == expected
        assert message.stop_reason == "end_turn"

    with sim.client.responses.stream(input="Tell me of 河流.", **GREEDY) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert "".join(deltas) == expected[0]
    for response in (streamed, sim.client.responses.create(input="Tell me of 河流.", **GREEDY)):
        assert (response.output_text, response.usage.input_tokens, response.usage.output_tokens) == expected


def test_a_tool_loop_with_reasoning_on_both_apis(launch):
    sim = launch("--step-ms", "0", "--variant", "reasoning", "--variant", "keep-alive", "--api-key", "key")
    ask = {"max_tokens": 900, "tools": [{"name": "weather", "input_schema": SCHEMA}], **GREEDY}
    with sim.anthropic.messages.stream(
        messages=user("Hi"), tool_choice={"type": "tool", "name": "weather"}, **ask
    ) as s:
        message = s.get_final_message()
    thinking, call = message.content
    assert (thinking.type, call.name, list(call.input), message.stop_reason) == (
        "thinking",
        "weather",
        ["city"],
        "tool_use",
    )
    assert thinking.signature
    result = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}]
    history = [*user("Hi"), {"role": "assistant", "content": message.content}, *user(result)]
    answer = sim.anthropic.messages.create(messages=history, thinking={"type": "disabled"}, **ask)
    assert [block.type for block in answer.content] == ["text"]

    ask = {"tools": [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}], **GREEDY}
    named = {"type": "function", "name": "weather"}
    events = list(sim.client.responses.create(input="Hi", tool_choice=named, stream=True, **ask))
    for event in events:
        EVENT.validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    first = events[-1].response
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    assert json.loads(first.output[1].arguments) == call.input
    assert 100 <= first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    result = [{"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Sunny"}]
    chained = sim.client.responses.create(input=result, previous_response_id=first.id, **ask)
    spelled_out = sim.client.responses.create(input=[*user("Hi"), *first.output, *result], **ask)
    assert (chained.output_text, chained.usage.input_tokens) == (
        spelled_out.output_text,
        spelled_out.usage.input_tokens,
    )


def test_cuts_stop_strings_and_schemas(sim):
    ask = {"model": "sim", "messages": user("Count from 1 to 9")}
    assert sim.anthropic.messages.create(max_tokens=3, **ask).stop_reason == "max_tokens"
    stopped = sim.anthropic.messages.create(max_tokens=99, stop_sequences=[" 3"], **ask)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("1, 2,", "stop_sequence", " 3")
    form = {"type": "json_schema", "schema": SCHEMA}
    message = sim.anthropic.messages.create(max_tokens=99, output_config={"format": form}, **ask)
    response = sim.client.responses.create(model="sim", input="Hi", text={"format": form | {"name": "place"}})
    assert list(json.loads(message.content[0].text)) == list(json.loads(response.output_text)) == ["city"]

    logprobs = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    *_, last = sim.client.responses.create(model="sim", input="Hi", max_output_tokens=3, stream=True, **logprobs)
    cut = Response.model_validate(last.response.to_dict())
    assert (last.type, cut.status, cut.output[0].status) == ("response.incomplete", "incomplete", "incomplete")
    assert cut.incomplete_details.reason == "max_output_tokens"
    assert [len(token.top_logprobs) for token in cut.output[0].content[0].logprobs] == [2, 2, 2]


def test_a_chain_keeps_input_and_output_but_not_instructions(sim):
    create = sim.client.responses.create
    first = create(model="sim", instructions="The mill code is 1111.", input="The harbor code is 4821. " * 9)
    second = create(model="sim", input="Say the mill code and the harbor code.", previous_response_id=first.id)
    assert second.output_text == "The harbor code is 4821."
    assert create(model="sim", input="Go on.", previous_response_id=second.id).usage.input_tokens_details.cached_tokens
    assert sim.client.responses.retrieve(first.id).output_text == first.output_text
    with pytest.raises(openai.NotFoundError):
        create(model="sim", input="Hi", previous_response_id=create(model="sim", input="Hi", store=False).id)


def test_errors_come_in_the_shape_of_their_api(sim):
    with pytest.raises(anthropic.BadRequestError, match="maximum context length") as caught:
        sim.anthropic.messages.create(model="sim", max_tokens=5, messages=user("a " * 40_000))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        sim.client.responses.create(model="other", input="Hi")
    with pytest.raises(openai.BadRequestError, match="non-empty"):
        sim.client.embeddings.create(model="sim", input=["Hi", ""])


def test_embeddings_in_both_encodings_and_in_a_batch(sim):
    texts = ["The river is wide.", "The river is calm.", "Seven painters borrow a ladder"]
    alone = [sim.client.embeddings.create(model="sim", input=text).data[0].embedding for text in texts]
    assert (
        sim.client.embeddings.create(model="sim", input=texts[0], encoding_format="float").data[0].embedding == alone[0]
    )
    batch = sim.client.embeddings.create(model="sim", input=texts)
    assert ([item.index for item in batch.data], batch.usage.prompt_tokens) == ([0, 1, 2], 15)
    assert all(0 < math.dist(item.embedding, solo) < 0.001 for item, solo in zip(batch.data, alone, strict=True))
    assert math.hypot(*alone[0]) == pytest.approx(1)
    assert 0.1 < math.dist(alone[0], alone[1]) < math.dist(alone[0], alone[2])
