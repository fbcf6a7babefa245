"""The standalone script tells a faulty server from a fixed one by itself."""

import subprocess
import sys

import pytest
from apis import bodies
from harness import simulator

from loadchaos.data.baseline import Baseline
from loadchaos.data.finding import Finding
from loadchaos.data.op import Op
from loadchaos.data.profile import Profile, Target
from loadchaos.data.redact import Redactor
from loadchaos.plan import schemas
from loadchaos.shrink.writeup import Smallest, write_up

SCHEMA = schemas.record({"code": schemas.constant("7")})
TOOLS = [bodies.tool(name, SCHEMA, strict=True) for name in ("save", "load")]
CASES = {
    "grammar-dropped": ("bad-json", {"response_format": bodies.schema_format(SCHEMA)}),
    "forced-tool": ("bad-tool-call", {"tools": TOOLS, "tool_choice": bodies.named("save")}),
    "wrong-index": ("protocol", {"n": 2}),
    "overrun": ("runaway", {"ignore_eos": True}),
}


@pytest.mark.parametrize("fault", CASES)
def test_it_sees_a_broken_promise_behind_http_200(fault, tmp_path):
    code, fields = CASES[fault]
    body = {"messages": [{"role": "user", "content": "Call load."}], "max_tokens": 60, "stream": True} | fields
    steps = [Op(body | {"stream_options": {"include_usage": True}}, f"r{number}") for number in range(12)]
    finding = Finding("F1", code, "cause", "error", "title", "promised", "seen", 0, 1)
    smallest = Smallest(steps, finding, 1, 2, Baseline(model="sim"), is_error=True)
    made = write_up(smallest, Profile(target=Target("127.0.0.1:1")), Redactor({}), "case", anonymous=False)
    (script := tmp_path / "case.py").write_text(made.script)
    for flags, status in ((["--fault", fault], 1), ([], 0)):
        with simulator(tmp_path, *flags, "--step-ms", "2") as sim:
            done = subprocess.run([sys.executable, "-I", "-S", script, sim.url], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (status, ""), done.stdout
