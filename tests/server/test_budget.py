"""The memory of all open requests together is bounded, and large ones cannot keep small ones out."""

import gc
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from glassgpt.server import answer, exchange

SCORED = {"prompt": ["ab" * 20] * 20, "max_tokens": 10, "echo": True, "logprobs": 20, "ignore_eos": True}
RESERVED = "glassgpt_response_bytes"


def test_large_responses_take_turns_and_a_small_one_goes_past_them(gated, monkeypatch):
    monkeypatch.setattr(exchange, "RESPONSE_BUDGET", 12 * 2**20)
    live = gated()
    with ThreadPoolExecutor(7) as pool:
        large = [pool.submit(live.complete, **SCORED) for _ in range(6)]
        live.until(lambda: len(live.server.app.state.traffic.exchanges) == 6 and live.worker.waiting())
        small = pool.submit(live.complete, prompt="a")
        live.until(lambda: live.worker.waiting() % 20 == 1)
        assert live.worker.waiting() == 21 and live.metric(RESERVED) < exchange.RESPONSE_BUDGET / 2
        live.gate.allow()
        assert {one.result().status_code for one in [small, *large]} == {200}
    live.until(lambda: live.metric(RESERVED) == 0)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["a"] * 300, "max_tokens": 1}),
        ("/v1/completions", {"prompt": "a", "n": 60, "max_tokens": 120}),
        ("/v1/completions", {"prompt": ["ab" * 60] * 30, "max_tokens": 0, "echo": True, "logprobs": 0}),
        ("/v1/completions", SCORED),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "n": 8, "logprobs": True, "top_logprobs": 20},
        ),
    ],
)
def test_what_is_set_aside_covers_what_a_response_holds(start, tuned, monkeypatch, path, body):
    live, held, whole = start({"tuned": tuned}), [], answer.Answer._whole

    def measured(self):
        response = whole(self)
        gc.collect()
        held.append((tracemalloc.get_traced_memory()[0], live.metric(RESERVED)))
        return response

    live.http.post(path, json=body | {"ignore_eos": True})  # fills the caches of the model and the libraries
    monkeypatch.setattr(answer.Answer, "_whole", measured)
    tracemalloc.start()
    try:
        assert live.http.post(path, json=body | {"ignore_eos": True}).status_code == 200
    finally:
        tracemalloc.stop()
    [(used, reserved)] = held
    assert reserved / 4 < used < reserved


def test_a_response_is_counted_until_its_client_has_read_it(start, tiny):
    live = start({"tiny": tiny})
    live.server.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with live.connect(SCORED | {"prompt": SCORED["prompt"] * 4}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert live.metric(RESERVED) > 2**20
        live.read_until(connection, b'"usage"')
        live.until(lambda: live.metric(RESERVED) == 0)


def test_half_sent_bodies_are_bounded_and_leave_room_for_small_ones(start, tiny, monkeypatch):
    monkeypatch.setattr(exchange, "BODY_BUDGET", 100_000)
    live = start({"tiny": tiny})
    bodies = live.server.app.state.traffic.bodies
    part = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99000\r\n\r\n" + b" " * 30_000
    with ExitStack() as stack:
        for free in (70_000, 40_000):
            stack.enter_context(live.connect()).sendall(part)
            live.until(lambda free=free: bodies.free == free)
        assert live.http.post("/tokenize", json={"prompt": "a" * 30_000}).status_code == 429
        assert live.complete(prompt="a").status_code == 200
    live.until(lambda: bodies.free == bodies.size)


def test_the_tokens_of_one_request_have_a_limit(start, tiny, monkeypatch):
    monkeypatch.setattr(answer, "MAX_TOKENS", 100)
    live = start({"tiny": tiny})
    assert live.complete(prompt="a", n=10, max_tokens=9).status_code == 200
    assert "may read and write 100 tokens" in live.complete(prompt="a", n=10, max_tokens=10).text
