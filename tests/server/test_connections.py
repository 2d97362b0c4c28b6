"""Clients that hold a connection without using it. These also fail if uvicorn's protocol class changes."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import pytest

from glassgpt.server import connections

LONG = {"prompt": "a", "max_tokens": 60, "ignore_eos": True}
HEAD = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/comp", b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"]
)
def test_a_client_that_stops_sending_is_dropped(start, tiny, sent):
    with start({"tiny": tiny}, stall_seconds=0.05).connect() as connection:
        connection.sendall(sent)
        assert connection.recv(100) == b""


def test_a_client_that_never_reads_is_dropped_but_one_that_waits_is_not(gated):
    live = gated(stall_seconds=0.1)
    connections = live.server.server_state.connections
    with live.connect(
        LONG | {"prompt": ["a" * 40] * 300, "max_tokens": 20, "logprobs": 50, "echo": True, "stream": True}
    ):
        live.gate.wait()
        (ours,) = connections
        ours.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with live.connect() as idle:  # by the time that this one is dropped, the first has waited as long
            assert idle.recv(1) == b""
        assert ours in connections

        live.gate.allow(12)
        live.until(lambda: ours not in connections and live.worker.waiting() == 0)
        live.gate.allow()
        live.until(lambda: not live.lm.busy)
        assert len(live.gate.passes) <= 13


@pytest.mark.parametrize("opening", [b"POST /tokenize HTTP/1.1\r\nName: ", HEAD % 100_000], ids=["head", "body"])
def test_a_client_that_sends_a_byte_now_and_then_is_dropped(start, tiny, opening):
    live = start({"tiny": tiny}, stall_seconds=0.2)
    with live.connect() as connection:
        connection.sendall(opening)

        def dropped():
            with suppress(OSError):
                return not connection.send(b"a")
            return True

        live.until(dropped)
    assert not live.metric("glassgpt_requests_total", status="400")


def test_past_the_limit_the_longest_idle_make_room_and_those_at_work_stay(gated, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 16)
    live = gated()
    with ExitStack() as stack:
        working = [stack.enter_context(live.connect(LONG)) for _ in range(14)]
        live.until(lambda: live.worker.waiting() == 14)
        idle = [stack.enter_context(live.connect()) for _ in range(30)]
        assert all(connection.recv(1) == b"" for connection in idle[:28])
        assert live.http.get("/health").status_code == 200
        assert live.complete(prompt="a").json()["error"]["code"] == "too_many_requests"
        live.gate.allow()
        assert all(live.read_until(connection, b'"completion_tokens":60') for connection in working)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on open files")
def test_health_answers_with_more_idle_connections_than_the_process_may_open(tiny_folder):
    limited = "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (160, 160)); from glassgpt.cli import main; main()"
    command = [sys.executable, "-c", limited, "serve", "-m", tiny_folder, "--port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process, ExitStack() as stack:
        stack.callback(process.kill)
        url = httpx.URL(json.loads(process.stdout.readline())["url"])
        for _ in range(200):
            stack.enter_context(socket.create_connection((url.host, url.port)))
        # Sooner than the 30 seconds after which idle clients would be dropped anyway.
        assert httpx.get(url.join("/health"), timeout=25, trust_env=False).status_code == 200
        process.terminate()
        assert process.communicate()[1] == b""
