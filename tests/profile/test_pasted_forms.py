"""A curl command as terminals, browsers and word processors hand it over."""

import json
import re
from pathlib import Path

import pytest

from loadchaos.data.errors import UsageError
from loadchaos.profile.starter import starter_from_curl

BODY = {"messages": [{"role": "user", "content": "It’s 5 – “so” what?"}], "max_tokens": 12}
URL = "http://127.0.0.1:8000/v1/chat/completions"
DATA = f"'{json.dumps(BODY, ensure_ascii=False)}'"
PROMPTS = [
    "(base) ➜  ~ ",
    "➜  serving git:(main) ✗ ",
    "➜  serving ",
    "~/serving on  main [!?] via 🐍 v3.11 took 2s ❯ ",
    "jo@box ~/serving (main)> ",
    "bash-5.1$ ",
    "/ # ",
    "time@box:~$",
    "λ ",
    "env=prod $ ",
    "[ k8s=prod ns=llm ] ~/serving ❯ ",
    "env % ",
    "env=prod> ",
    "❯ ",
    "└─$ ",
    "\x1b[32mjo@box\x1b[0m:~$ ",
]


@pytest.fixture
def pasted(load):
    def imported(text):
        yaml, warnings = starter_from_curl(text, "report", Path())
        assert warnings == []
        return load(yaml).profile

    return imported


@pytest.mark.parametrize("prompt", [*PROMPTS, "12:03:44 ~/work ", "In [3]: !", "1. ", "box ", "Then I ran "])
def test_a_command_after_any_prompt(pasted, prompt):
    (workload,) = pasted(f"{prompt}curl {URL} -H 'X-Team: a' \\\n  -d {DATA}\n{prompt}\n").workloads
    assert workload.body == BODY


@pytest.mark.parametrize("prompt", PROMPTS)
def test_so_are_the_commands_around_it(pasted, prompt):
    lines = [f"{prompt}export N=3", f"{prompt}for i in $(seq $N); do", f"for> curl {URL} -d {DATA} &", "for> done"]
    profile = pasted("\n".join(lines))
    assert (profile.workloads[0].body, profile.load.concurrency) == (BODY, 3)


def test_comments_and_prose_are_no_commands(pasted):
    prose = "N=2\n# N=5\nWe use curl -s here, and it isn't slow.\nAbout 50% read it's output.\n"
    assert pasted(f"{prose}for i in $(seq $N); do curl {URL} -d {DATA}; done").load.requests == 2


@pytest.mark.parametrize("option", ["–d", "—data", "––data-raw", "−d", "–json", "-–data"])
def test_a_word_processors_dashes(pasted, option):
    profile = pasted(f"seq 4 | xargs –I N –P 2 curl –sS –X POST {URL} —header 'X-Team: a' {option} {DATA}")
    assert (profile.workloads[0].body, profile.target.headers, profile.load.concurrency) == (BODY, {"X-Team": "a"}, 2)


def for_cmd(text):
    """As Chrome's "Copy as cURL (cmd)" quotes a word."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '^"' + re.sub(r"[^\w\s:=+~'/.,?;()*`-]", r"^\g<0>", escaped).replace("\n", "^\n\n") + '^"'


@pytest.mark.parametrize("indent", [None, 2])
def test_copy_as_curl_for_cmd(pasted, indent):
    body = {"messages": [{"role": "user", "content": 'It\'s "$5" & `2^3`\n100% of C:\\x'}]}
    data = for_cmd(json.dumps(body, indent=indent))
    profile = pasted(f"C:\\>curl {for_cmd(URL)} ^\n  -H {for_cmd('X-Team: a')} ^\n  --data-raw {data}")
    assert (profile.workloads[0].body, profile.target.headers) == (body, {"X-Team": "a"})


def test_cmds_doubled_quotes(pasted):
    profile = pasted('curl "h:1/v1/completions" -d "{""prompt"": ""a $b"", ""user"": """"}"')
    assert profile.workloads[0].body == {"prompt": "a $b", "user": ""}


@pytest.mark.parametrize(
    "rest",
    [
        f"{URL} -d ‘{{“prompt”: “a”}}’",
        f"{URL} -d ‘{{“prompt”: “a (b”}}’",
        f"{URL} -d '{{“prompt”: “a”}}'",
        f'{URL} -d \'{{"prompt": "a", “n”: 1}}\'',
        f'{URL} -d \'{{"prompt": "a"}}’',
        f"{URL} \\\n -H “X-Team: a” -d {DATA}",
        f"„{URL}“ -d {DATA}",
        f"{URL} -H“X-Team: a” -d {DATA}",
        f'{URL} -H "X-Team: a” -d {DATA}',
    ],
)
def test_curly_quotes_are_refused_with_their_name(pasted, rest):
    with pytest.raises(UsageError, match=r"report:1: .*curly quotes"):
        pasted(f"curl {rest}")


def test_options_whose_backslashes_markdown_has_swallowed(pasted):
    profile = pasted(f"curl {URL}\n-d {DATA}\n  --header 'X-Team: a'\n-bash: oops\n- then it hangs\n")
    assert profile.workloads[0].body == BODY
    assert "X-Team" in profile.target.headers | profile.workloads[0].headers
