"""The launch command as it ran, and when it is left out."""

import subprocess

import pytest

from loadchaos.profile.load import load_profile
from loadchaos.profile.variables import as_run


@pytest.mark.parametrize(
    "words",
    [
        "${FLAGS:-} $FLAGS ${UNSET:-} ${UNSET:-plain} ${EMPTY:-a} ${EMPTY-b} ${FLAGS?}",
        "${FLAGS:+--spec $FLAGS} ${UNSET:+--spec} ${UNSET:-${FLAGS}}",
        """'$FLAGS' "it's $FLAGS" \\$FLAGS""",
        "a; for FLAGS in 1; do echo $FLAGS; done",
        "a; FLAGS=own; echo $FLAGS",
    ],
)
def test_a_command_as_it_ran_needs_no_variables(words, monkeypatch):
    monkeypatch.setenv("FLAGS", "--tokens 3")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)
    printed = subprocess.check_output(f"echo {words}", shell=True)
    assert subprocess.check_output(as_run(f"echo {words}"), shell=True, env={}) == printed


@pytest.mark.parametrize("launch", ["serve ${FLAGS:-}", "serve $FLAGS", "serve $(cat flags)"])
@pytest.mark.parametrize("url", ["http://h:81", "http://h:${PORT:-81}", "http://me:${UNSET}@${HOST}:81"])
def test_a_launch_with_variables_serves_only_its_own_port(launch, url, monkeypatch):
    monkeypatch.delenv("PORT", raising=False)

    def kept(given):
        return load_profile({"target": {"url": url, "launch": launch}}, [], {"target.url": given}).profile.target.launch

    assert (kept("other:81"), kept("other:82")) == (launch, "")


def test_a_nested_shell_fills_in_its_own_variables(monkeypatch):
    monkeypatch.setenv("FLAGS", "--tokens 3")
    assert as_run("cd a && exec setsid /bin/bash -lc 'serve $FLAGS'").endswith("-lc 'serve --tokens 3'")
    # These have another environment, or no shell.
    for command in "docker run image sh -c 'serve $FLAGS'", "env -i sh -c 'serve $FLAGS'", "python -c 'a $FLAGS'":
        assert as_run(command) == command
