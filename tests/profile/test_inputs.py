"""Pasted commands and exported traffic, as people bring them."""

import json
import shutil
from pathlib import Path

import pytest

from loadchaos import apis
from loadchaos.campaigns.preview import willing_server
from loadchaos.data.baseline import Baseline
from loadchaos.data.errors import UsageError
from loadchaos.data.op import Cue
from loadchaos.profile.starter import starter_from_curl
from loadchaos.traffic.groups import arrivals_of, group
from loadchaos.traffic.models import models_notes
from loadchaos.traffic.recipe import first_recipe

INPUTS = Path(__file__).with_name("inputs")
BIRD = [{"role": "user", "content": "Name a bird."}]
POST = "curl h:1/v1/completions -d"


@pytest.fixture
def pasted(load):
    def imported(text):
        yaml, imported.warnings = starter_from_curl(text, "report", Path())
        return load(yaml).profile

    return imported


def example(name):
    return (INPUTS / name).read_text(encoding="utf-8")


def prompts(profile):
    return [apis.texts_of(step)[-1] for step in profile.scripts[0].steps]


@pytest.mark.parametrize(("name", "count"), [("background-loop.md", 24), ("xargs.md", 12)])
def test_one_request_many_times_at_once(pasted, name, count):
    profile = pasted(example(name))
    assert (profile.load.concurrency, profile.load.requests, profile.chaos.cancel) == (count, count, 0)
    assert (len(profile.workloads), pasted.warnings) == (1, [])


def test_a_timeout_and_a_pause_make_a_script(pasted):
    first, second = pasted(example("timeout-then-probe.md")).scripts[0].steps
    assert (first.start, first.leave) == (Cue(), Cue("sent", delay=2))
    assert (second.start, second.leave) == (Cue("end", first.name, delay=1), None)


def test_a_loops_variables_are_filled_in(pasted):
    profile = pasted(example("loop-variables.md"))
    assert prompts(profile) == [f"Request {number}: Name a bird." for number in range(1, 17)]
    assert {step.start for step in profile.scripts[0].steps} == {Cue()}


@pytest.mark.parametrize("name", ["heredoc-to-file.md", "body-in-variable.md", "powershell.txt"])
def test_a_body_from_elsewhere_in_the_text(pasted, name):
    (workload,) = pasted(example(name)).workloads
    assert (workload.body["messages"], pasted.warnings) == (BIRD, [])


def test_each_command_keeps_its_model_where_the_server_lists_it(pasted):
    profile = pasted(example("two-models.md"))
    for listed, expected in (["base", "adapter-b"], {"base", "adapter-b"}), (["base"], {"base"}):
        baseline = Baseline(model="base", models=listed)
        ops = [op for index in range(20) for op in group(first_recipe(profile, baseline), index)]
        assert {op.body["model"] for op in ops} == expected
    assert models_notes(profile, baseline) == ["The server does not list adapter-b, so those requests go to base."]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'for ((i=0; i<3; i++)); do {POST} "{{\\"prompt\\": \\"n$((i * 2))\\"}}"; done', ["n0", "n2", "n4"]),
        (f"N=2\nfor i in `seq $N`\ndo\n  {POST} '{{\"prompt\": \"'$i'\"}}' &\ndone", ["1", "2"]),
        (f'a=("x y" z)\nfor p in "${{a[@]}}"; do {POST} "{{\\"prompt\\": \\"$p\\"}}"; done', ["x y", "z"]),
        (f'ask() {{\n {POST} \'{{"prompt": "\'"$1"\'"}}\'\n}}\nask a &\nsleep 0.5\nask b', ["a", "b"]),
        (f'seq 2 | xargs -I N -P 2 {POST} \'{{"prompt": "N"}}\'', ["1", "2"]),
        (f"""seq 2 | xargs -I{{}} -P2 sh -c '{POST} "{{\\"prompt\\": \\"{{}}\\"}}"'""", ["1", "2"]),
        (f'for i in 1 2; do\n{POST} @- <<EOF\n{{"prompt": "$i"}}\nEOF\ndone', ["1", "2"]),
        (f"for i in 1 2; do echo '{{\"prompt\": \"'$i'\"}}' | {POST} @- > out.$i; done", ["1", "2"]),
        (f'B=$(cat <<EOF\n{{"prompt": "a"}}\nEOF\n)\nIt isn\'t much: {POST} "$B" -m 1', ["a"]),
        (f'[me@box ~]$ {POST} \'{{"prompt": "a"}}\' \\  \n\n>   --max-time 0.5\n{{"id": "it\'s"}}', ["a"]),
    ],
)
def test_other_shell_forms(pasted, text, expected):
    assert (prompts(pasted(text)), pasted.warnings) == (expected, [])


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (f'\nwhile true; do {POST} \'{{"prompt": "a"}}\'; done', "report:2: a while loop is not followed"),
        (f'for i in $(ls); do {POST} \'{{"prompt": "a"}}\'; done', "report:1: the loop's list comes from a command"),
        (f'watch -n1 {POST} \'{{"prompt": "a"}}\'', "report:1: watch is not followed"),
        (f'{POST} \'{{"prompt": "a"}}\' -m 600', "report:1: its timeout of 600 s is left out"),
        (f'{POST} \'{{"prompt": "a"}}\'\nwget h/v1/completions', "report:2: skipped, as only curl is read"),
    ],
)
def test_what_cannot_be_carried_over_is_named_with_its_line(pasted, text, told):
    assert len(pasted(text).workloads) == 1
    assert told in "\n".join(pasted.warnings)


@pytest.mark.parametrize("text", [f"for i in {{1..9999999}}; do {POST} x; done", f"f() {{ f; {POST} x; }}\nf"])
def test_endless_scripts_are_refused(pasted, text):
    with pytest.raises(UsageError, match=r"report:1: .*limit"):
        pasted(text)


def test_a_python_dict_gets_the_json_to_write(load):
    (warning,) = load(example("python-dict.yaml")).warnings
    assert "p.yaml:4" in warning and "Python's spelling" in warning
    written = json.loads(warning.partition("; write ")[2])
    assert (written["stop"], written["logprobs"], written["messages"][0]["content"]) == (
        None,
        True,
        "Name a bird.\nOne word.",
    )


@pytest.fixture
def sent(load):
    def planned(name, text=None, *sets, count=1):
        Path(name).write_bytes(text) if text else shutil.copy(INPUTS / name, name)
        planned.loaded = load(f"{{workloads: {{kind: custom, file: {name}}}, chaos: {{cancel: 0}}}}", *sets)
        planned.recipe = first_recipe(planned.loaded.profile, willing_server("tiny", 0))
        return [group(planned.recipe, index)[0] for index in range(count)]

    return planned


def test_sharegpt_keeps_its_system_prompt_tools_and_calls(sent):
    (op,) = sent("sharegpt-tools.json")
    system, _, call, result, _, last = op.body["messages"]
    assert (system["content"], last["content"]) == ("You run a ferry desk.", "And to Skerry?")
    assert op.body["tools"][0]["function"]["name"] == "next_ferry"
    assert call["tool_calls"][0]["function"] == {"name": "next_ferry", "arguments": '{"to": "Holm"}'}
    assert (result["tool_call_id"], result["content"]) == (call["tool_calls"][0]["id"], '{"at": "14:10"}')


def test_a_gateways_log_gives_only_its_requests(sent):
    (op,) = sent("gateway-log.jsonl")
    assert op.body.keys() == {"model", "stream", "messages", "max_tokens", "temperature", "response_format"}
    assert "gateway-log.jsonl:1: entry 1: it is read as a log's record" in sent.loaded.warnings[0]
    assert "metadata" in sent.loaded.warnings[0]


def test_a_trace_keeps_its_lengths_blocks_and_times(sent):
    first, second = sent("mooncake.jsonl", count=2)
    one, other = (apis.texts_of(op)[0].split() for op in (first, second))
    assert (len(one), len(other), first.body["max_tokens"], second.body["max_tokens"]) == (1300, 1100, 40, 25)
    assert one[:1024] == other[:1024] and one[1024:1040] != other[1024:1040]
    assert (list(arrivals_of(sent.recipe)), sent.recipe.load.requests) == ([0, 0.85], 2)
    sent("mooncake.jsonl", None, "load.speed=10")
    assert list(arrivals_of(sent.recipe)) == pytest.approx([0, 0.085])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_tables_read_alike_however_they_are_saved(sent, encoding, separator, newline):
    def saved(text):
        return text.replace(",", separator).replace("\n", newline).encode(encoding)

    ops = sent("t.csv", saved(example("trace.csv")), count=2)
    assert [(len(apis.texts_of(op)[0].split()), op.body["max_tokens"]) for op in ops] == [(1300, 40), (1100, 25)]
    assert list(arrivals_of(sent.recipe)) == [0, 0.85]
    (op,) = sent("p.csv", saved('Id,Prompt,Max Tokens\n1,"Say ""hi""\ntwice",7\n'))
    assert (apis.texts_of(op), op.body["max_tokens"]) == (['Say "hi"\ntwice'], 7)
    assert sent.loaded.warnings[0].endswith("p.csv:1: these columns are not sent: id")


def test_azures_trace_has_dates(sent):
    rows = (
        b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6805900,37,4\n2023-11-16 18:15:50.9951690,9,2\n"
    )
    sent("azure.csv", rows)
    assert list(arrivals_of(sent.recipe)) == pytest.approx([0, 4.314579])


def test_a_table_of_unknown_columns_is_refused(sent):
    with pytest.raises(UsageError, match=r"t\.csv:1: this is a table"):
        sent("t.csv", b"user,cost\n1,2\n")


def test_a_batch_file_keeps_each_lines_endpoint(sent):
    bodies = {"/v1/messages": {"messages": BIRD, "max_tokens": 4}, "/v1/embeddings": {"input": "a"}}
    bodies |= {"/v1/responses": {"input": "a"}, "/v1/chat/completions": {"messages": BIRD}}
    lines = [json.dumps({"custom_id": "x", "url": url, "body": body}).encode() for url, body in bodies.items()]
    assert [op.api for op in sent("b.jsonl", b"\n".join(lines), count=4)] == [
        "messages",
        "embeddings",
        "responses",
        "chat",
    ]
    with pytest.raises(UsageError, match=r"m\.jsonl:2: loadchaos does not test /v1/moderations"):
        sent("m.jsonl", lines[0] + b'\n{"url": "/v1/moderations", "body": {"input": "a"}}')


def test_a_loop_up_to_an_unknown_limit_is_taken_once(pasted):
    profile = pasted(f"""for ((i=0;i<limit;i++)); do {POST} '{{"prompt": "a"}}'; done""")
    assert len(profile.workloads) == 1 and "bounds are not known" in str(pasted.warnings)
