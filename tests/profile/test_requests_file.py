"""Users' requests, in each format and encoding."""

import json
from pathlib import Path

import pytest

from loadchaos.traffic.inputs.requests_file import RequestsFile

PROMPTS = ["café \u2028 one", "[INST] 二 😀"]
BODIES = [{"messages": [{"role": "user", "content": prompt}]} for prompt in PROMPTS]
BATCH = [{"custom_id": "a", "url": "/v1/chat/completions", "body": body} for body in BODIES]
SHAREGPT = [{"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": "Hi"}]} for p in PROMPTS]


def lines(entries: list) -> str:
    return "\n\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("bodies.jsonl", lines(BODIES)),
        ("batch", lines(BATCH)),
        ("sharegpt.json", lines(SHAREGPT)),
        ("messages.jsonl", lines([body["messages"] for body in BODIES])),
        ("array.json", json.dumps(SHAREGPT, indent=2)),
        ("prompts.txt", "\n \n".join(PROMPTS) + "\n"),
    ],
    ids=lambda value: value[:14],
)
def test_formats(name, text, encoding):
    for newline in ("\n", "\r\n", "\r"):
        Path(name).write_bytes(text.replace("\n", newline).encode(encoding))
        assert list(RequestsFile(name)) == BODIES


def test_one_body_over_several_lines():
    Path("one.json").write_text(json.dumps({"prompt": "x", "n": 2}, indent=2))
    assert list(RequestsFile("one.json")) == [{"prompt": "x", "n": 2}]


def test_doubtful_entries_are_warned_of(load):
    Path("r.jsonl").write_text(lines([{"conversations": []}, {"prompt": "x", "n": "2"}]))
    quoted, skipped = load("workloads: {kind: custom, file: r.jsonl}").warnings
    assert "r.jsonl:3: n is text" in quoted
    assert "skipped (1)" in skipped
    assert RequestsFile("r.jsonl")[0]["prompt"] == "x"


@pytest.mark.parametrize(
    ("name", "data", "told"),
    [
        ("r.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n{"text": "b"}\n', ["r.jsonl:3: ", "r.jsonl:4: a request needs"]),
        ("r.json", b'[\n{"prompt": "a"},\n{"messages": "b"}\n]', ["r.json:3: entry 2: messages must be"]),
        ("r.json", b'[\n{"prompt": "a"}\n{"prompt": "b"}\n]', ["r.json:3: JSON is malformed"]),
        ("r.txt", b"fine\ncaf\xe9\n", ["r.txt:2: this is not UTF-8"]),
        ("r.csv", b'prompt,seed\n"a nail,1\nb,2\nc 6" nail,3\n', ["r.csv:2: a quote opens a cell"]),
        ("r.txt", b"", ["holds no request"]),
        ("r.jsonl.gz", b"\x1f\x8b", ["not a text file"]),
    ],
)
def test_mistakes_have_line_numbers(refusal, name, data, told):
    Path(name).write_bytes(data)
    message = refusal(f"workloads: {{kind: custom, file: {name}}}")
    assert [part for part in told if part not in message] == []


def test_a_table_may_hold_whole_conversations():
    Path("r.csv").write_text('messages,max_tokens\n"[{""role"": ""user"", ""content"": ""Hi""}]",5\n')
    assert list(RequestsFile("r.csv")) == [{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}]
