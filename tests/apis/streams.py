"""Sound replies of the Messages, Responses and embeddings APIs, written by hand from their specs."""

import json

from loadchaos.data.op import Op

ARGUMENTS = '{"city": "Köln"}'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OPS = {
    "messages": Op(
        {"messages": [], "stream": True, "max_tokens": 99, "tools": [{"name": "look", "input_schema": SCHEMA}]},
        api="messages",
    ),
    "responses": Op(
        {
            "input": "",
            "stream": True,
            "max_output_tokens": 99,
            "tools": [{"type": "function", "name": "look", "parameters": SCHEMA}],
        },
        api="responses",
    ),
    "embeddings": Op({"input": ["a", "b"]}, api="embeddings"),
}
VECTORS = {"data": [{"index": 1, "embedding": [0.6, 0.8]}, {"index": 0, "embedding": "AACAPwAAAAA="}], "usage": {}}


def wire(events):
    return [f"event: {each['type']}\ndata: {json.dumps(each, ensure_ascii=False)}\n\n".encode() for each in events]


def messages():
    def block(index, start, kind, field, *texts):
        return [
            {"type": "content_block_start", "index": index, "content_block": start},
            *({"type": "content_block_delta", "index": index, "delta": {"type": kind, field: t}} for t in texts),
            {"type": "content_block_stop", "index": index},
        ]

    usage = {"input_tokens": 5, "cache_read_input_tokens": 20, "output_tokens": 1}
    call = {"type": "tool_use", "id": "c1", "name": "look", "input": {}}
    return [
        {"type": "message_start", "message": {"id": "m1", "content": [], "usage": usage}},  # 0
        *block(0, {"type": "thinking", "thinking": ""}, "thinking_delta", "thinking", "Hm."),  # 1 to 3
        *block(1, {"type": "text", "text": ""}, "text_delta", "text", "Grüß ", "dich."),  # 4 to 7
        *block(2, call, "input_json_delta", "partial_json", ARGUMENTS[:9], ARGUMENTS[9:]),  # 8 to 11
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 30}},  # 12
        {"type": "message_stop"},  # 13
    ]


def responses():
    """The events have no numbers yet."""
    text, of_text, of_call = "Grüß dich.", {"item_id": "m1", "output_index": 0, "content_index": 0}, {"item_id": "f1"}

    def said(*texts):
        return {"type": "message", "id": "m1", "content": [{"type": "output_text", "text": t} for t in texts]}

    def call(arguments):
        return {"type": "function_call", "id": "f1", "call_id": "c1", "name": "look", "arguments": arguments}

    usage = {"input_tokens": 25, "output_tokens": 30, "total_tokens": 55, "input_tokens_details": {"cached_tokens": 20}}
    final = {"id": "r1", "status": "completed", "output": [said(text), call(ARGUMENTS)], "usage": usage}
    events = [
        ("created", {"response": {"id": "r1", "status": "in_progress"}}),  # 0
        ("output_item.added", {"output_index": 0, "item": said()}),  # 1
        ("content_part.added", of_text | {"part": {"type": "output_text", "text": ""}}),  # 2
        ("output_text.delta", of_text | {"delta": text[:5]}),  # 3
        ("output_text.delta", of_text | {"delta": text[5:]}),  # 4
        ("output_text.done", of_text | {"text": text}),  # 5
        ("content_part.done", of_text | {"part": {"type": "output_text", "text": text}}),  # 6
        ("output_item.done", {"output_index": 0, "item": said(text)}),  # 7
        ("output_item.added", {"output_index": 1, "item": call("")}),  # 8
        ("function_call_arguments.delta", of_call | {"output_index": 1, "delta": ARGUMENTS}),  # 9
        ("function_call_arguments.done", of_call | {"output_index": 1, "arguments": ARGUMENTS}),  # 10
        ("output_item.done", {"output_index": 1, "item": call(ARGUMENTS)}),  # 11
        ("completed", {"response": final}),  # 12
    ]
    return [{"type": f"response.{name}", **fields} for name, fields in events]


def numbered(events):
    return [{"sequence_number": number} | each for number, each in enumerate(events)]
