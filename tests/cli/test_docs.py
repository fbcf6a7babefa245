"""What the manual shows, works."""

import re
import shlex
from pathlib import Path
from typing import get_args

import pytest
from cli.in_process import invoke
from harness import cli, read_summary, simulator

from loadchaos.data.codes import Code
from loadchaos.profile.load import load_profile
from loadchaos.traffic.ingredients import INGREDIENTS

ROOT = Path(__file__).parents[2]
PATHS = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
PAGES = {name: path.read_text(encoding="utf-8") for name, path in PATHS.items()}
NOT_A_PROFILE = re.compile(r"^(apiVersion|jobs):", re.MULTILINE)
PROFILES = {
    f"{name}-{number}": text
    for name, page in PAGES.items()
    for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    if name != "profile.md" and not NOT_A_PROFILE.search(text)  # tests/profile has those of profile.md.
}


def readme_commands():
    lines = "".join(re.findall(r"```sh\n(.*?)```", PAGES["README.md"], re.DOTALL)).splitlines()
    commands = [shlex.split(line.removeprefix("uv run "), comments=True) for line in lines]
    return [words[1:] for words in commands if words[0] == "loadchaos"]


def test_the_readmes_demo(tmp_path):
    done = cli(*readme_commands()[0], cwd=tmp_path)
    (folder,) = (tmp_path / "reports").iterdir()
    assert done.returncode == 0, done.stderr
    assert f"{folder.name}/report.html" in done.stdout
    # The swapped text also moves the logprobs of any witness that it hits, which may be too short to show a marker.
    codes = {finding["code"] for finding in read_summary(folder)["findings"]}
    assert codes - {"corruption"} == {"crash", "cross-talk", "bad-tool-call"}


@pytest.mark.slow
def test_the_readmes_other_commands(tmp_path, monkeypatch):
    """As written, but for the port and the length of the work. The server has a new fault by the time of the hunt.

    That fault shows in one request every time, so a single replay does not depend on timing.
    """
    monkeypatch.chdir(tmp_path)
    shorter = {"run": ["--requests", 40, "--seed", 1], "replay": ["--times", 1], "shrink": ["--budget", "0.1s"]}
    statuses, fast, fault = {}, ("--step-ms", "0.3"), ("--fault", "cut-says-completed")
    with simulator(tmp_path, *fast) as healthy, simulator(tmp_path, *fault, *fast) as faulty:
        for words in readme_commands()[1:]:
            url = faulty.url if "hunt" in words else healthy.url
            words = [word.replace("http://127.0.0.1:8000", url) for word in words]
            # The README's first run has the same workloads as its second, which probes the features.
            unprobed = ["--set", "probes=false"] if "mixed" in words else []
            statuses.setdefault(words[0], []).append(invoke(*words, *shorter.get(words[0], []), *unprobed).returncode)
    passes = {name: [0] for name in ("profiles", "init", "validate", "shrink", "report", "judge", "history")}
    assert statuses == passes | {"run": [0, 0, 1], "replay": [1], "compare": [1]}


@pytest.mark.parametrize("name", PROFILES)
def test_each_profile_shown_is_valid(name, tmp_path, monkeypatch):
    for variable in re.findall(r"(?:\$\{|api_key_env: )(\w+)", PROFILES[name]):
        monkeypatch.setenv(variable, "http://127.0.0.1:1/value")
    (tmp_path / "requests.jsonl").write_text('"Hello."\n')
    (path := tmp_path / "shown.yaml").write_text(PROFILES[name], encoding="utf-8")
    assert load_profile(path, need_url=False).name == "shown"


@pytest.mark.parametrize("path", sorted((ROOT / "docs/reproductions").iterdir()), ids=lambda path: path.name)
def test_each_reproduction_is_listed_and_loads(path):
    assert f"(reproductions/{path.name})" in PAGES["defects.md"]
    if path.suffix == ".yaml":
        assert load_profile(path, need_url=False).profile.description


def test_every_code_and_ingredient_is_described():
    assert [code for code in get_args(Code) if f"| `{code}` |" not in PAGES["findings.md"]] == []
    assert [name for name in INGREDIENTS if f"`{name}`" not in PAGES["hunting.md"]] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name]):
        assert (PATHS[name].parent / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[Path(path).name or name], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
