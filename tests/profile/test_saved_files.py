"""Tables and logs as people save them. Each is read rightly or named with its line; none is misread in silence."""

import json
from pathlib import Path

import pytest

from loadchaos.data.errors import LoadchaosError
from loadchaos.traffic.inputs.requests_file import RequestsFile

RIVER = {"messages": [{"role": "user", "content": "Name a river"}], "max_tokens": 12}
GREETING = {"messages": [{"role": "user", "content": "Greet me, briefly"}], "max_tokens": 60}
TABLE = 'prompt,max_tokens\nName a river,12\n"Greet me, briefly",60\n'


def saved(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return RequestsFile(name)


def said(file):
    try:
        checked = file.check()
    except LoadchaosError as error:
        return str(error)
    return "\n".join(checked.problems + checked.warnings)


@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("sep=,\n" + TABLE, ""),
        ("sep=:\nprompt:max_tokens\nName a river:12\nGreet me, briefly:60\n", ""),
        (",\n\n" + TABLE, ""),
        ('Support prompts\n"Exported on Monday, by Jo",\n\n' + TABLE, ":4: this is the header"),
        ('# the 5" screens\nQuestion,\n' + TABLE, ":3: this is the header"),
        (TABLE.replace("12\n", '12\n,\n"",""\n , \n'), ""),
        (TABLE.replace("\n", ",,\n"), ""),
        (TABLE.replace("12\n", "12\nprompt,max_tokens\n"), ""),
        ("| prompt | max_tokens |\n|---|--:|\n| Name a river | 12 |\n| Greet me, briefly | 60 |\n", ""),
    ],
)
def test_what_stands_around_a_tables_rows_is_not_sent(name, text, told):
    file = saved(name, text)
    assert list(file) == [RIVER, GREETING]
    assert told in said(file) if told else said(file) == ""


@pytest.mark.parametrize("row", [",72", "Total,72"])
def test_a_row_without_a_prompt_is_skipped_and_named(row):
    file = saved("t.csv", TABLE + row)
    assert list(file) == [RIVER, GREETING]
    assert "t.csv:4: " in said(file)


def test_a_quote_inside_a_bare_cell_is_text():
    file = saved("t.csv", 'prompt,seed\na 5" nail,1\nb,2\nc 6" nail,3\n')
    assert [body["messages"][0]["content"] for body in file] == ['a 5" nail', "b", 'c 6" nail']


@pytest.mark.parametrize(
    ("separator", "column", "cell", "value"),
    [
        *((",", "max_tokens", cell, 1200) for cell in ["1,200", "1.200", "1 200", "1\u202f200", "1'200", "1.2E+03"]),
        *((";", "max_tokens", cell, 1200) for cell in ["1,200", "1.200,00", "1,200.00", "1200,0", " 1200 "]),
        (",", "max_tokens", "4,000", 4000),
        (",", "seed", "9,007,199,254,740,993", 2**53 + 1),
        (",", "seed", "-1,20,000", -120_000),
        (";", "temperature", "0,7", 0.7),
        (",", "temperature", "1,200", 1.2),
        (",", "top_p", ".950", 0.95),
    ],
)
def test_numbers(separator, column, cell, value):
    assert saved("t.csv", f'prompt{separator}{column}\na{separator}"{cell}"\n')[0][column] == value


def test_a_traces_lengths_and_times_may_have_separators_too():
    file = saved("t.csv", "timestamp_ms;input_length;output_length\n0;1,300;1 200\n1.850,5;2.048;8\n")
    assert [(file.entry(row).trace.prompt_tokens, file[row]["max_tokens"]) for row in (0, 1)] == [
        (1300, 1200),
        (2048, 8),
    ]
    assert list(file.times()) == [0, 1.8505]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("prompt,max_tokens\na,12.5\n", "t.csv:2: max_tokens must be a whole number, and is 12.5"),
        ("prompt,max_tokens\na,12.000\n", "t.csv:2: max_tokens is 12.000, which may mean 12 or 12000"),
        ('prompt,max_tokens\na,"1,2,3"\n', "t.csv:2: max_tokens must be a number"),
        ("prompt,temperature\na,nan\n", "t.csv:2: temperature must be a number"),
        ("prompt,max_tokens\na,1,200\n", "t.csv:2: this row has 3 cells"),
        ("timestamp,isl,osl\nnan,5,5\n", "t.csv:2: timestamp must be a finite number"),
        ("timestamp\tisl\tosl\n1,200\t5\t5\n", "t.csv:2: timestamp is 1,200, which may mean 1.2 or 1200"),
        ('prompt\na\n"never closed\nb\n', "t.csv:3: a quote"),
        ("prompt,Prompt\na,b\n", "t.csv:1: two columns are named prompt"),
        ("Tell me the name of a long river,12\nGreet me in a few words,60\n", "t.csv:1: this is a table"),
        ("Our prompts\nFrage;Länge\nNenne einen Fluss;12\nGrüße mich;60\n", "t.csv:2: this is a table"),
    ],
)
def test_what_is_doubtful_in_a_table_is_refused(text, told, refusal):
    saved("t.csv", text)
    assert told in refusal("workloads: {kind: custom, file: t.csv}")


def test_one_column_without_a_header_loses_its_quotes():
    file = saved("t.csv", 'Name a river\n"Greet me, briefly"\n')
    assert [body["messages"] for body in file] == [RIVER["messages"], GREETING["messages"]]
    assert "t.csv:1: no header" in said(file)


@pytest.mark.parametrize("name", ["gateway.log", "requests.txt", "requests.jsonl", "requests.tsv"])
@pytest.mark.parametrize(
    "form",
    [
        "2026-03-14T09:26:53Z BODY",
        "[2026-03-14 09:26:53,120] [INFO] {worker-1} POST /v1/chat/completions body=BODY status=200",
        'Mar 14 09:26:53 box gateway[77]: {"user": "jo"} BODY',
        "gateway-1  | \x1b[32mINFO\x1b[0m\tBODY",
        "BODY 200 12ms",
        "level=info body=QUOTED took=3ms",
        '1773480413 {"request": BODY}',
    ],
)
def test_a_log_gives_its_bodies(name, form):
    texts = [json.dumps(RIVER), json.dumps(GREETING)]
    file = saved(name, "\n".join(form.replace("BODY", text).replace("QUOTED", json.dumps(text)) for text in texts))
    assert list(file) == [RIVER, GREETING]
    assert said(file) == f"{name}:1: it is read as a log, and only the JSON request of each line is sent"


def test_a_log_keeps_its_times_and_its_other_lines_are_named():
    lines = ["00 started", "01 listening", f"02,5 {json.dumps(RIVER)}", '03 {"id": 1}', f"04 {json.dumps(GREETING)}"]
    file = saved("out.txt", "".join(f"2026-03-14 09:26:{line}\n" for line in lines))
    assert (list(file), list(file.times())) == ([RIVER, GREETING], [0, 1.5])
    assert "out.txt:1: lines that hold no request are skipped (3)" in said(file)


@pytest.mark.parametrize(
    "line", [json.dumps(RIVER)[:-9], repr(RIVER), json.dumps(RIVER).replace('"', r"\x22"), json.dumps(RIVER) * 2]
)
def test_a_logged_request_that_cannot_be_read_is_refused(line):
    (problem,) = saved("g.log", f"09:26:53 {json.dumps(RIVER)}\n09:26:54 {line}\n").check().problems
    assert problem.startswith("g.log:2: ")


def test_prompts_that_only_speak_of_json_or_tables_stay_prompts():
    prompts = ["Name a river", 'Fix this: {"a": 1', "yes, text", "No", f"Explain {json.dumps(RIVER)}", "Why, then?"]
    file = saved("p.txt", "\n".join(prompts))
    assert [body["messages"][0]["content"] for body in file] == prompts
    assert said(file).startswith("p.txt:5: ")


@pytest.mark.parametrize(("name", "text"), [("r.txt", "one\ntwo\n"), ("r.json", '["one", "two"]')])
def test_a_file_that_changes_while_it_is_in_use_is_never_misread(name, text):
    file = saved(name, text)
    second = file[1]
    Path(name).write_text(text + "\n\n")
    assert file[1] == second
    for other in text.replace("two", "six"), "":
        Path(name).write_text(other)
        with pytest.raises(LoadchaosError, match=f"{name} was changed"):
            file[1]


def test_a_log_of_json_lines_may_hold_other_events():
    file = saved("g.log", '{"level": "info"}\n' + json.dumps({"level": "info", "body": RIVER}))
    assert (list(file), "skipped (1)" in said(file)) == ([RIVER], True)


@pytest.mark.parametrize("text", ["Frage;Länge\nEin Fluss?;12\n", "09:26:53 Name a river\n09:26:54 Greet me\n"])
def test_text_that_looks_like_a_table_or_a_log_is_warned_of(text):
    assert said(saved("p.txt", text)).startswith("p.txt:1: this looks like a log or a table")


@pytest.mark.parametrize("columns", ["input_length;output_length", "prompt;max_tokens"])
@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["46095.25", "46095,2501"], 8.64),
        (["46095.393668981", "46097.393680556"], 172_801),
        (["1773480413000", "1773480415000"], 2),
        (["1773480413000000", "1773480415000000"], 2),
        (["1773480413000000000", "1773480415000000000"], 2),
    ],
)
def test_a_time_is_read_in_its_own_unit(columns, cells, seconds):
    file = saved("t.csv", f"timestamp;{columns}\n" + "".join(f"{cell};5;5\n" for cell in cells))
    assert list(file.times()) == pytest.approx([0, seconds], abs=0.01)
    assert "not sent" not in said(file)


@pytest.mark.parametrize(("first", "last", "is_told"), [(46095, 46099, False), (46095.123456, 46099.123456, True)])
def test_seconds_stay_seconds_and_those_that_could_be_dates_are_named(first, last, is_told):
    file = saved("t.csv", f"timestamp,isl,osl\n{first},5,5\n{last},5,5\n")
    assert list(file.times()) == pytest.approx([0, 4])
    assert ("t.csv:2: " in said(file)) == is_told


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [
        ("t.csv", "timestamp,isl,osl\n1.77348E+12,5,5\n", "t.csv:2: timestamp is 1.77348E+12, which a spreadsheet"),
        ("t.csv", 'prompt,seed\n"Say \\"hi\\" now",1\n', "t.csv:2: a cell starts with a quote"),
        ("t.tsv", 'prompt\tseed\n"Hamlet" is by whom?\t1\n', "t.tsv:2: a cell starts with a quote"),
        ("t.csv", TABLE + "Exported on Monday\n", "t.csv:4: this row has only 1 of the header's 2 cells"),
        ("t.txt", "prompt          max_tokens\nName a river    12\n", "t.txt:1: this looks like a log or a table"),
        ("t.txt", "{\\rtf1\\ansi\n\\f0 Name a river\\\n}", "t.txt: RTF is not read"),
        ("t.yaml", "- prompt: Name a river\n", "t.yaml: YAML is not read"),
        ("t.xls", "<html><table>\n", "t.xls: XLS is not read"),
    ],
)
def test_what_would_be_misread_is_named(name, text, told):
    assert told in said(saved(name, text))


@pytest.mark.parametrize(
    "prompts",
    [
        ['Fix this JSON: {"input": "abc"}', 'Explain {"prompt": "hi"} to me'],
        [f"Is this valid? {json.dumps(body)}" for body in (RIVER, GREETING)],
        ["Name a river", "Text, please", "Greet me, briefly"],
    ],
)
def test_a_file_of_sentences_is_no_log_and_no_table(prompts):
    assert [body["messages"][0]["content"] for body in saved("p.txt", "\n".join(prompts))] == prompts


def test_words_that_stand_before_every_body_are_a_logs():
    file = saved("p.txt", "".join(f"Received request: {json.dumps(body)}\n" for body in (RIVER, GREETING)))
    assert list(file) == [RIVER, GREETING]


def test_digits_of_any_script():
    assert saved("t.csv", "prompt,max_tokens\na,１２\n")[0]["max_tokens"] == 12
