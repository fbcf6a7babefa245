from threading import Thread
from unittest.mock import Mock

import pytest
import trio
from cli.in_process import invoke
from drive.servers import CHAT, Server, run

from loadchaos.baseline import learn
from loadchaos.data.errors import InconclusiveError
from loadchaos.shrink import jobs
from loadchaos.shrink.recorded import open_finding


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """A run with one server error, and with commands whose variable is gone."""
    folder = tmp_path_factory.mktemp("failed")
    with Server(lambda request: request.refuse(500, "out of order")) as server, pytest.MonkeyPatch.context() as patch:
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        patch.setenv("GONE", "1")
        commands = {"restart": "true ${GONE}", "logs": {"recorded": "true ${GONE}"}}
        run(server.url, folder, commands, scripts=[{"steps": [{"body": CHAT}]}])
        server.shutdown()
    return folder


@pytest.mark.parametrize("status", [400, 404, 429])
def test_a_replay_whose_requests_are_refused_is_inconclusive(status, failed, serve, monkeypatch):
    monkeypatch.setenv("GONE", "1")
    server = serve(lambda request: request.refuse(status, "not today"))
    done = invoke("replay", failed, "--finding", "F1", "--url", server.url, "--times", 1)
    assert (done.returncode, f"refused 1 of 1 requests (HTTP {status})" in done.stdout) == (3, True), done.stdout


def test_a_replay_that_is_served_passes_without_the_variables_of_commands_that_it_does_not_run(failed, serve):
    done = invoke("replay", failed, "--finding", "F1", "--url", serve().url, "--times", 2)
    assert (done.returncode, done.stdout.strip()) == (0, "F1 (server-error) recurred 0 of 2 times."), done.stderr


def test_a_typed_command_does_not_let_the_recorded_ones_run(failed):
    loaded = open_finding(failed, "F1", None, ["target.logs.mine=echo"], allow_commands=False).loaded
    assert (loaded.profile.target.logs, loaded.profile.target.restart) == ({"mine": "echo"}, "")


def test_a_replay_does_not_print_a_key_that_the_server_quotes(failed, serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-quoted-0123456789")
    server = serve()
    monkeypatch.setattr(learn, "learn", Mock(side_effect=InconclusiveError("refused: sk-quoted-0123456789")))
    recorded = open_finding(failed, "F1", server.url, [], allow_commands=False)
    with pytest.raises(InconclusiveError, match=r"refused: \$\{OPENAI_API_KEY\}"):
        trio.run(jobs.replay, recorded, 1, lambda progress: None, trio.sleep_forever)
