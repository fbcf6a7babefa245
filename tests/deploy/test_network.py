"""What stands between the tester and a server: TLS, gateways and proxies."""

import gzip
import select
import shutil
import socket
import ssl
import subprocess
import sys
import zlib
from base64 import b64encode

import pytest
import trustme
from apis.replies import DONE, chunk
from drive.servers import CHAT, STREAM, WAIT_S, assert_clean, get, group_of, in_process, run, send, wait_until

from loadchaos.data.op import Cue, Op

KEY = {"Authorization": "Bearer sk-for-the-target"}


@pytest.fixture
def authority(tmp_path):
    """A private CA, whose certificate is in ca.pem."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return authority


@pytest.fixture
def tls(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


def test_a_private_ca_and_a_client_certificate(serve, authority, tls, tmp_path):
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    files = {name: str(tmp_path / f"{name}.pem") for name in ("client_cert", "client_key")}
    client, server = authority.issue_cert("tester"), serve(tls=tls)
    client.cert_chain_pems[0].write_to_path(files["client_cert"])
    client.private_key_pem.write_to_path(files["client_key"])
    trust = {"ca_file": str(tmp_path / "ca.pem")}
    assert (send(server.url, Op(CHAT), **trust).row.outcome, server.requests) == ("failed", [])
    assert send(server.url, Op(CHAT), insecure=True, **files).row.outcome == "completed"
    assert_clean(run(server.url, tmp_path / "run", trust | files))


def test_an_untrusted_certificate_is_explained_and_insecure_lets_it_pass(serve, tls, tmp_path):
    server = serve(tls=tls)
    summary = run(server.url, tmp_path / "strict")
    assert (summary.verdict, summary.findings, server.requests) == ("inconclusive", [], [])
    assert all(words in summary.reasons[0] for words in ("not trusted", "target.ca_file", "target.insecure"))
    assert_clean(run(server.url, tmp_path / "insecure", {"insecure": True}))


@pytest.mark.parametrize("how", ["fin", "rst", "half-close"])
def test_a_client_can_leave_a_tls_stream(serve, tls, how):
    def load(request):
        request.start()
        request.send(chunk(content="one "))
        request.hold()

    server = serve(load, tls=tls)
    exchange = send(server.url, Op(STREAM, name="a", leave=Cue("token"), how=how), insecure=True)
    assert (exchange.row.outcome, exchange.row.left) == ("cancelled", "stream")
    assert server.departure("a") in ("fin", "rst")


def test_a_gateway_with_a_prefix_a_query_headers_and_gzip(serve, tmp_path):
    def gate(request):
        if request.method == "POST":
            return request.reply(gzip.compress(request.healthy_body()), headers={"Content-Encoding": "gzip"})
        return False

    server, workloads = serve(gate=gate), [{"stream": 0.5, "headers": {"x-tier": "gold"}}]
    target = {"headers": {"X-Team": "red", "X-Tier": "free"}, "extra": {"user": "me"}}
    summary = run(f"{server.url}/team/llm/v1/chat/completions?api-version=1", tmp_path, target, workloads=workloads)
    assert_clean(summary)
    assert summary.output_tokens == 18
    for request in server.requests:
        assert request.path.startswith("/team/llm/") and request.path.endswith("?api-version=1")
        assert request.headers["X-Team"] == "red"
        assert request.headers.get_all("X-Tier") == ["gold" if request.is_load else "free"]
        assert request.method == "GET" or request.body["user"] == "me"


def test_a_compressed_stream_is_read_as_it_comes(serve):
    def load(request):
        if request.name == "witness":
            return request.answer()
        packer = zlib.compressobj(wbits=31)
        request.start(headers={"Content-Encoding": "gzip"})
        request.send(packer.compress(chunk(content="one ")) + packer.flush(zlib.Z_SYNC_FLUSH))
        server.seen("witness")
        return request.send(packer.compress(chunk("stop") + DONE) + packer.flush())

    server, ops = serve(load), (Op(STREAM, name="a"), Op(CHAT, name="witness", start=Cue("token", of="a")))
    exchanges = in_process(server.url, lambda airspace: group_of(airspace, *ops).run())
    assert [exchange.row.outcome for exchange in exchanges] == ["completed", "completed"]


def test_ipv6(serve, tmp_path):
    try:
        server = serve(host="::1")
    except OSError:
        pytest.skip("this machine has no ::1")
    assert_clean(run(server.url.removeprefix("http://"), tmp_path))


def test_a_run_goes_through_the_proxy_that_the_environment_names(serve, monkeypatch, tmp_path):
    server, proxy = serve(), serve()
    monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("://", "://me:proxy-word@"))
    assert_clean(run(server.url, tmp_path))
    assert (server.requests, len(proxy.loads)) == ([], 6)
    for request in proxy.requests:
        assert request.path.startswith(f"{server.url}/")
        assert request.headers["Proxy-Authorization"] == f"Basic {b64encode(b'me:proxy-word').decode()}"


@pytest.mark.parametrize(
    ("variable", "no_proxy", "proxied"),
    [
        ("http_proxy", "", True),
        ("ALL_PROXY", "example.invalid", True),
        ("HTTPS_PROXY", "", False),
        ("HTTP_PROXY", "example.invalid, 127.0.0.1", False),
        ("HTTP_PROXY", "*", False),
    ],
)
def test_proxy_variables(serve, monkeypatch, variable, no_proxy, proxied):
    server, proxy = serve(), serve()
    monkeypatch.setenv(variable, proxy.url.removeprefix("http://"))
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert send(server.url, Op(CHAT)).row.status == get(server.url, f"{server.url}/v1/models").status == 200
    assert (len(proxy.requests), len(server.requests)) == ((2, 0) if proxied else (0, 2))


def test_https_is_tunnelled_and_the_proxy_never_sees_the_key(serve, tls, monkeypatch):
    def tunnel(request):
        with socket.create_connection(("127.0.0.1", server.port)) as upstream:
            request.send(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {upstream: request.connection, request.connection: upstream}
            while (ready := select.select(list(other), [], [], WAIT_S)[0]) and (data := ready[0].recv(65536)):
                other[ready[0]].sendall(data)
        return True

    server, proxy = serve(tls=tls), serve(gate=tunnel)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    assert send(server.url, Op(STREAM), insecure=True, headers=KEY).row.outcome == "completed"
    assert [(each.method, each.headers["Authorization"]) for each in proxy.requests] == [("CONNECT", None)]
    assert server.requests[0].headers["Authorization"] == KEY["Authorization"]


def test_a_proxy_that_refuses_a_tunnel_is_not_the_servers_fault(serve, tls, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", serve(gate=lambda request: request.refuse(407, "who are you?")).url)
    exchange = send(serve(tls=tls).url, Op(CHAT))
    assert (exchange.ending, exchange.row.flagged, exchange.trouble) == ("local", False, "the proxy failed: HTTP 407")


@pytest.mark.parametrize("written", ["socks5://me:proxy-word@127.0.0.1:{port}", "http://me:proxy-word@127.0.0.1:port"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(serve, monkeypatch, written):
    server, proxy = serve(), serve()
    monkeypatch.setenv("ALL_PROXY", written.format(port=proxy.port))
    exchange, page = send(server.url, Op(CHAT)), get(server.url, server.url)
    assert (exchange.ending, server.requests, proxy.requests) == ("local", [], [])
    assert page.trouble == exchange.trouble and "proxy" in page.trouble and "proxy-word" not in page.trouble


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_never_carries_the_key_elsewhere(serve, status):
    elsewhere = serve()
    server = serve(gate=lambda request: request.reply(b"", status, {"Location": elsewhere.url + request.path}))
    page = get(server.url, f"{server.url}/v1/models", headers=KEY)
    assert (page.status, page.text) == (status, f"{elsewhere.url}/v1/models")
    assert (send(server.url, Op(CHAT), headers=KEY).row.status, elsewhere.requests) == (status, [])


NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {{
        listen 127.0.0.1:{port};
        gzip on; gzip_types *;
        location /llm/ {{ proxy_pass {upstream}/; proxy_buffering off; }}
    }}
}}
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nginx"), reason="it needs Linux and nginx")
def test_through_nginx(serve, tmp_path):
    def load(request):
        request.start(headers={"Content-Type": "text/event-stream"})
        request.send(chunk(content="one ") if request.name == "leaver" else request.healthy_body())
        return request.name == "leaver" and request.hold()

    server = serve(load)
    steps = [{"name": "leaver", "body": STREAM, "leave": {"event": "token"}}]
    steps += [{"name": "stream", "body": STREAM}, {"name": "whole", "body": CHAT}]
    with socket.socket() as reserved:
        # Bound but not listening: nginx can share the port, and nobody else is given it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        (tmp_path / "nginx.conf").write_text(NGINX.format(port=port, upstream=server.url))
        nginx = subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
        wait_until(lambda: (tmp_path / "nginx.pid").exists() or nginx.poll() is not None)
    with nginx:
        try:
            assert nginx.poll() is None
            summary = run(f"127.0.0.1:{port}/llm", tmp_path / "run", scripts=[{"steps": steps}])
            assert_clean(summary)
            assert server.departure("leaver") == "fin"
        finally:
            nginx.kill()
    assert (summary.requests.completed, summary.cancels, summary.output_tokens) == (2, {"stream": 1}, 7)
