from harness import assert_judged_alike, launched

import loadchaos


def test_sigterm_reaches_the_server_behind_its_shell_and_not_its_engine(tmp_path):
    url, launch = launched("--variant", "abort-on-shutdown", "--variant", "engine-process")
    profile = {"workloads": [{"max_tokens": 8}], "load": {"requests": 4}, "chaos": {"cancel": 0}}
    sets = [f"{launch} | cat", "chaos.processes=[terminate]"]
    summary = loadchaos.run(profile, url=url, sets=sets, out=tmp_path / "run")
    assert [(each.severity, each.code, each.cause) for each in summary.findings] == [
        ("warning", "stream-cut", "shutdown, told")
    ]
    assert [incident.kind for incident in summary.incidents] == ["fault", "restart"]
    assert_judged_alike(tmp_path / "run")
