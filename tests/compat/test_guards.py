"""What keeps strangers and oversized requests from the gateway."""

import contextlib
import gzip
import signal
import socket
import subprocess
from http.client import HTTPException

import numpy as np
import pytest
import repositories
import servers
from clients import PATIENCE, Client, assert_same, fetch, ints
from differences import DENIED, UNAUTHENTICATED
from gevent.ssl import create_default_context
from tritonclient.utils import InferenceServerException

ROW = {"IN0": ints(1, 2, 3, 4)}
INFER = "/v2/models/nonbatching/infer"
BODY_SIZE = 1 << 20


@contextlib.contextmanager
def serving(folder, settings):
    (folder / "pillion.toml").write_text(settings)
    repository = repositories.copy("triton/tutorial", folder)
    with servers.pillion(repository, "builtin:identity", f"--config={folder}/pillion.toml") as it:
        yield it


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("guards"), 'gateway.body_size = "1 MiB"') as server:
        yield server


def bearer(token):
    return {"headers": {"authorization": f"Bearer {token}"}}


def assert_serves(client, **options):
    assert_same(client.infer("nonbatching", ROW, **options).as_numpy("OUT0"), ROW["IN0"])


def test_a_token_guards_all_but_probes_and_sighup_changes_it(tmp_path, protocol):
    (tmp_path / "token").write_text("first\n")
    with serving(tmp_path, 'gateway.token_file = "token"') as server, Client(server, protocol) as c:
        assert c.is_server_live() and c.is_server_ready()
        for options in {}, bearer("firs"), bearer("first1"):
            with c.refused(UNAUTHENTICATED):
                c.infer("nonbatching", ROW, **options)
            with c.refused(UNAUTHENTICATED):
                c.get_model_repository_index(**options)
        assert_serves(c, **bearer("first"))

        (tmp_path / "token").write_text("second")
        server.process.send_signal(signal.SIGHUP)
        server.wait_until(lambda: fetch(server, "/v2", **bearer("second"))[0] == 200)
        with c.refused(UNAUTHENTICATED):
            c.infer("nonbatching", ROW, **bearer("first"))
        assert "second" not in server.log.read_text()


def test_tls(tmp_path, protocol):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=t"
    command += f" -addext subjectAltName=IP:{servers.HOST}"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    certificate = str(tmp_path / "certificate")
    trust = {
        "grpc": {"root_certificates": certificate},
        "http": {"ssl_context_factory": lambda **_: create_default_context(cafile=certificate)},
    }
    with serving(tmp_path, '[gateway]\ntls_certificate = "certificate"\ntls_key = "key"') as server:
        with Client(server, protocol, ssl=True, **trust[protocol]) as client:
            assert_serves(client)
        with pytest.raises((HTTPException, ConnectionError)):
            fetch(server, "/v2")


@pytest.mark.parametrize(
    "settings, words",
    [
        ('token_file = "missing"', "`token_file`"),
        ('token_file = "pillion.toml"', "one word"),
        ('tls_key = "pillion.toml"', "both of `tls_certificate` and `tls_key`"),
        ('tls_key = "pillion.toml"\ntls_certificate = "pillion.toml"', "as PEM"),
    ],
)
def test_it_does_not_start_with_a_guard_that_cannot_work(tmp_path, settings, words):
    (tmp_path / "pillion.toml").write_text(f"[gateway]\nhttp = 0\n{settings}")
    command = [servers.PILLION, "serve", "--socket=socket"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1 and words in ended.stderr, ended.stderr


def test_callers_have_only_their_rights(tmp_path, protocol):
    settings = '[gateway.callers]\nload = false\nmodels = ["non*"]'
    with serving(tmp_path, settings) as server, Client(server, protocol) as client:
        assert_serves(client)
        assert [model["name"] for model in client.index()] == ["nonbatching"]
        for forbidden in client.load_model, client.unload_model:
            with client.refused(DENIED):
                forbidden("nonbatching")
        with client.refused(DENIED):
            client.infer("batching", {"IN0": ints([1, 2, 3, 4])})
        worker = {"model": str(servers.FIXTURES / "double.onnx")}
        assert fetch(server, "/v2/workers/migraphx/load", worker)[0] == 403


def test_shared_memory_is_off_unless_asked_for(gateway, protocol):
    with Client(gateway, protocol) as client:
        assert "system_shared_memory" not in client.get_server_metadata()["extensions"]
        with client.refused(DENIED, "--allow-client-shm"):
            client.register_system_shared_memory("region", "/compat-unused", 64)


def test_a_web_page_cannot_unload(gateway):
    page = {"Origin": "https://example.org"}
    assert fetch(gateway, "/v2/repository/models/nonbatching/unload", {}, page)[0] == 403
    assert fetch(gateway, "/v2/models/nonbatching/ready")[0] == 200


def test_a_model_from_no_repository_is_not_unloaded(gateway, protocol):
    with Client(gateway, protocol) as client, client.refused(DENIED, "no repository"):
        client.unload_model("identity")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_a_body_has_a_limit_also_when_decompressed(gateway, protocol, compression):
    key = "request_compression_algorithm" if protocol == "http" else "compression_algorithm"
    fitting, too_large = np.zeros(BODY_SIZE - 1024, np.uint8), np.zeros(BODY_SIZE + 1, np.uint8)
    with Client(gateway, protocol) as client:
        with pytest.raises(InferenceServerException, match=str(BODY_SIZE)):
            client.infer("identity", {"input": too_large}, **{key: compression})
        result = client.infer("identity", {"input": fitting}, **{key: compression})
        assert_same(result.as_numpy("output"), fitting)


def test_a_large_body_is_refused_before_it_is_sent(gateway):
    host, port = gateway.http.split(":")
    with socket.create_connection((host, int(port)), PATIENCE) as link:
        link.sendall(f"POST {INFER} HTTP/1.1\r\nContent-Length: {1 << 40}\r\n\r\n".encode())
        assert link.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_caller_that_sends_all_of_a_refused_body_still_reads_why(gateway):
    host, port = gateway.http.split(":")
    body = bytes(32 * BODY_SIZE)
    with socket.create_connection((host, int(port)), PATIENCE) as link:
        link.sendall(
            f"POST {INFER} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        reply = link.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 413") and b"Connection: close" in reply


def test_a_bomb_is_refused(gateway):
    bomb = gzip.compress(bytes(1 << 20)) * 900
    assert len(bomb) < BODY_SIZE
    assert fetch(gateway, INFER, bomb, {"Content-Encoding": "gzip"})[0] == 413


@pytest.mark.parametrize("key", ["data", "shape", "parameters", "unknown"])
def test_deep_nesting_is_refused(gateway, key):
    deep = "[" * 200_000 + "]" * 200_000
    fields = {"name": '"IN0"', "datatype": '"INT32"', "shape": "[4]", "data": "[1]", key: deep}
    tensor = ",".join(f'"{name}":{value}' for name, value in fields.items())
    assert fetch(gateway, INFER, f'{{"inputs":[{{{tensor}}}]}}'.encode())[0] == 400
    assert fetch(gateway, "/v2/health/ready")[0] == 200


def test_a_body_counts_against_the_quota_before_it_is_whole(tmp_path, protocol):
    # Once whole, the gRPC body would be refused for its model instead.
    with (
        serving(tmp_path, 'quotas.process.held_bytes = "2 MiB"') as server,
        Client(server, protocol) as client,
    ):
        name = "absent" if protocol == "grpc" else "identity"
        with pytest.raises(InferenceServerException, match="held_bytes"):
            client.infer(name, {"input": np.zeros(8 << 20, np.uint8)})
        assert_serves(client)
