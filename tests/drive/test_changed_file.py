"""A requests file that changes during a run is named."""

import pytest
from drive.servers import run


@pytest.mark.parametrize("text", ["", "another prompt\n" * 50])
def test_one_that_is_rewritten_ends_the_run(text, serve, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("my own prompt\n" * 50)

    def rewrite(request):
        file.write_text(text)
        request.answer()

    server = serve(rewrite)
    summary = run(server.url, tmp_path / "run", workloads=[{"kind": "custom", "file": str(file)}])
    assert (summary.verdict, summary.findings) == ("inconclusive", [])
    assert [reason for reason in summary.reasons if "prompts.txt was changed" in reason]


def test_one_that_is_deleted_before_a_worker_opens_it_ends_the_run(serve, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("my own prompt\n")

    def delete_in_the_baseline(request):
        if request.method == "POST":
            file.unlink(missing_ok=True)

    server = serve(gate=delete_in_the_baseline)
    summary = run(server.url, tmp_path / "run", workloads=[{"kind": "custom", "file": str(file)}])
    assert summary.verdict == "inconclusive"
    assert [reason for reason in summary.reasons if "prompts.txt: cannot be read" in reason]


@pytest.mark.parametrize(("text", "verdict"), [("unchecked\n", "inconclusive"), ("my own prompt\nunchecked\n", "pass")])
def test_only_what_was_checked_is_sent(text, verdict, serve, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("my own prompt\n")
    bodies = []

    def replace_in_the_baseline(request):
        if request.method == "POST":
            if not bodies:
                file.unlink()
                file.write_text(text)
            bodies.append(request.body)

    server = serve(gate=replace_in_the_baseline)
    summary = run(server.url, tmp_path / "run", workloads=[{"kind": "custom", "file": str(file)}])
    assert "unchecked" not in str(bodies)
    assert summary.verdict == verdict
    assert ("prompts.txt was changed" in str(summary.reasons)) == (verdict != "pass")
