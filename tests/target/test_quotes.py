"""What a log only quotes from a prompt or a reply is no evidence, and what the server says itself still is."""

import json

import pytest
import trio
from judge.histories import alive, feed, found, judge_of, request

from loadchaos.data import events
from loadchaos.data.redact import Redactor
from loadchaos.judge.history import History
from loadchaos.target.log import ServerLog
from loadchaos.traffic.known import COUNTING_TASK

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
TRACEBACK = 'Traceback (most recent call last):\n  File "app.py", line 3, in main\n    rows[9]\nIndexError: no'
OWN_TRACEBACK = 'Traceback (most recent call last):\n  File "core.py", line 9, in step\n    ids[0]\nKeyError: 0'
TEXTS = [
    "What does CUDA out of memory mean?",
    "CUDA out of memory",
    OOM,
    f"Explain {OOM}",
    f"请解释 {OOM} 的意思",
    f'My "job" ends with this:\n\n```\n{OOM}\n```\nWhy?',
    TRACEBACK,
    f"Help.\n{TRACEBACK}\n{OOM}\nThanks",
]
STYLES = {
    "raw": "INFO received request: {}".format,
    "repr": "DEBUG [server.py:9] got {!r} from a client".format,
    "json": lambda text: json.dumps({"level": "info", "body": json.dumps({"said": text})}),
    "each line with a prefix": lambda text: "\n".join(f"INFO 01-02 [log.py:4] {line}" for line in text.split("\n")),
    "end cut": lambda text: f"INFO prompt {text[:60]}...",
    "start cut": lambda text: f"INFO prompt ...{text[-64:]}",
    "middle cut": lambda text: f"Receive: {text[:50]!r} ... {text[-50:]!r}",
}


def judged(log, prompt="Hello", reply="Hi"):
    """The log comes first, as it does when a server logs a request before our worker reports it."""
    history = History(judge_of(), lambda: 1.0)
    followed = ServerLog(history, Redactor({}), None)
    for line in log.split("\n"):
        followed.add("", line)
    feed(history.judge, request(0.5, 0.9, reply, body={"messages": [{"role": "user", "content": prompt}]}))
    trio.run(followed.catch_up)
    return history.judge


def signatures(*arguments, **texts):
    return [logged.entry.signature for logged in judged(*arguments, **texts).view.log]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_a_quotation_is_no_entry_and_hides_none(text, style):
    quoted = STYLES[style](text)
    assert signatures(quoted, prompt=text) == signatures(quoted, reply=text) == []
    for own, signature in (OOM, "CUDA out of memory"), (OWN_TRACEBACK, "KeyError in step"):
        for prefix in "", "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:1] ":
            said = "\n".join(prefix + line for line in own.split("\n"))
            assert signatures(f"{quoted}\n{said}", prompt=text) == signatures(said, prompt=text) == [signature]


@pytest.mark.parametrize(
    ("prompt", "line"),
    [
        ("Segmentation fault", "sh: line 1: 12 Segmentation fault (core dumped) serve"),
        ("Why does GGML_ASSERT(n > 0) failed show?", "/src/ggml.c:12: GGML_ASSERT(n > 0) failed"),
        ("What does CUDA error mean?", "INFO request 7 ended: CUDA error: device-side assert triggered"),
        ("Hello", "ERROR the worker failed, output: 'CUDA error: no'"),
        ("CUDA error", "INFO prompt: 'CUDA error'; ERROR CUDA error: no"),
        ("CUDA out of memory", "INFO request 7 failed: CUDA out of memory"),
        ("Hello", 'level=warn msg="runner failed" output="CUDA error: no"'),
    ],
)
def test_the_servers_own_line_counts(prompt, line):
    assert len(signatures(line, prompt=prompt)) == 1


@pytest.mark.parametrize(
    "line",
    [
        "INFO Generated response c-1: output: 'It says \\'CUDA error\\'.', finish_reason: abort",
        "Finish: obj=GenerateReqInput(rid='1'), out={'text': 'A Segmentation fault is",
    ],
)
def test_a_logged_reply_that_never_reached_us_is_no_entry(line):
    assert signatures(line) == []


@pytest.mark.parametrize("lead", ["", "12:00:07 ERROR flagged: "])
@pytest.mark.parametrize("text", [OOM, "CUDA out of memory", TRACEBACK], ids=range(3))
def test_the_first_request_shows_how_the_log_quotes_a_prompt(lead, text):
    log = f"{lead.replace('07', '01')}{COUNTING_TASK}\n{lead}{text}"
    assert signatures(log, prompt=text) == []
    assert signatures(f"{log}\n{OWN_TRACEBACK}", prompt=text) == ["KeyError in step"]
    assert signatures(f"{log}\nERROR [core.py:1] {OOM}", prompt=text) == ["CUDA out of memory"]


def test_a_quotation_does_not_name_the_cause_of_a_crash():
    judge = judged(f"INFO received request: {OOM}", prompt=OOM)
    feed(judge, events.Exited(1.5, "was ended by SIGKILL"), events.LoadCleared(2))
    assert found(judge) == [("error", "crash", "was ended by SIGKILL")]


def test_a_refusal_that_quotes_its_prompt_does_not_sound_fatal():
    prompt = "My engine died with CUDA error 700"
    log = OWN_TRACEBACK.replace("KeyError: 0", f"ValueError: cannot read {prompt}")
    assert [severity for severity, _, _ in found(judged(log, prompt=prompt))] == ["warning"]


@pytest.mark.parametrize(
    ("line", "severity"),
    [
        ("ERROR Failed to advance FSM for request c-1 for tokens 198. Please file an issue.", "warning"),
        ("ERROR Unexpected: grammar rejected tokens [198] for request c-1. Terminating request.", "error"),
    ],
)
def test_a_grammar_that_refuses_a_token(line, severity):
    assert [each[:2] for each in found(feed(judged(line), alive(5)))] == [(severity, "server-log")]
    crashed = feed(judged(line), events.Exited(1.5, "was ended by SIGKILL"), events.LoadCleared(2))
    assert ("error", "crash", "was ended by SIGKILL") in found(crashed)
