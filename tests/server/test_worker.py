"""Sharing a model among clients, some of which misbehave."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from glassgpt.server.models import Served

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions

LONG = {"prompt": "a", "max_tokens": 60, "ignore_eos": True}


def read_until(connection, marker):
    data = b""
    while marker not in data:
        data += (chunk := connection.recv(1 << 16))
        assert chunk, data
    return data


def test_the_first_token_is_sent_before_the_second_is_made(gated):
    live = gated()
    with live.connect(LONG | {"stream": True}) as connection:
        live.gate.allow(1)
        assert b'"finish_reason":null' in read_until(connection, b"}\n\n")


def test_a_request_joins_and_leaves_the_running_batch(gated):
    live = gated()
    with live.connect(LONG):
        live.gate.allow(2)
        live.gate.wait()
        with live.connect({"prompt": "bcd", "max_tokens": 2, "ignore_eos": True}) as second:
            live.until(lambda: live.worker.waiting() == 1)
            live.gate.allow(4)
            read_until(second, b'"completion_tokens":2')
        live.gate.wait()
        assert [len(segments) for segments in live.gate.passes] == [1, 1, 1, 2, 2, 1]


def test_a_long_prompt_does_not_stall_a_stream(gated):
    live = gated(context_length=1024)
    with live.connect(LONG):
        live.gate.wait()
        with live.connect({"prompt": "b" * 1000}):
            live.until(lambda: live.worker.waiting() == 1)
            live.gate.allow(4)
            live.gate.wait()
    for segments in live.gate.passes[1:4]:
        stream, chunk = sorted(len(segment.tokens) for segment in segments)
        assert stream == 1 < chunk < live.lm.backend.step_tokens


def test_many_prompts_do_not_hold_up_a_single_one(gated):
    live = gated()
    with live.connect({"prompt": ["a"] * 1000, "max_tokens": 1}):
        live.gate.wait()
        waiting = live.worker.waiting()
        with live.connect({"prompt": "b", "max_tokens": 1}) as single:
            live.until(lambda: live.worker.waiting() == waiting + 1)
            live.gate.allow(2)
            assert read_until(single, b"usage").startswith(b"HTTP/1.1 200")
            assert live.worker.waiting() > 500


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_slots_and_the_queue_at_the_next_step(gated, stream):
    live = gated()
    with live.connect(LONG | {"prompt": ["a"] * 300, "stream": stream}):
        live.gate.allow(2)
        live.gate.wait()
        assert live.metric("glassgpt_running") == live.metric("glassgpt_slots")
        assert live.metric("glassgpt_waiting") == 300 - live.metric("glassgpt_slots")
    live.until(lambda: live.metric("glassgpt_requests_total", status="499") == 1)
    live.gate.allow()
    live.until(lambda: not live.lm.scheduler.busy)
    assert len(live.gate.passes) == 3 and live.metric("glassgpt_waiting") == 0


def test_a_call_runs_between_steps_unless_its_client_has_left(gated):
    live, ran = gated(), []

    @live.server.app.post("/call")
    async def call(body: dict, workers: Served):
        return await workers.pick(None).call(lambda: ran.append(body["name"]) or live.lm.encode(body["name"]))

    with live.connect(LONG):
        live.gate.wait()
        with live.connect({"name": "gone"}, "/call"):
            live.until(lambda: live.worker.waiting() == 1)
        live.until(lambda: live.worker.waiting() == 0)
        with live.connect({"name": "ab"}, "/call") as connection:
            live.until(lambda: live.worker.waiting() == 1)
            live.gate.allow(1)
            read_until(connection, b"[0,1]")
    live.gate.allow()
    assert ran == ["ab"] and live.http.post("/call", json={"name": "€"}).status_code == 400


def test_a_full_queue_is_a_429_until_there_is_room(gated):
    live = gated(max_queue=2)
    create = live.openai().completions.create
    with live.connect(LONG | {"prompt": ["a"] * (live.lm.scheduler.capacity + 2)}):
        live.gate.wait()
        for stream in (False, True):
            with pytest.raises(openai.RateLimitError) as error:
                create(model="tiny", prompt="a", stream=stream)
            assert error.value.response.headers["retry-after"] == "1"
    live.until(lambda: live.worker.waiting() == 0)
    live.gate.allow()
    assert create(model="tiny", prompt="a").choices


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
        live.until(lambda: not live.lm.scheduler.busy)
        assert len(live.gate.passes) <= 13


def test_a_fault_in_the_model_ends_its_requests_with_an_error_and_the_server_goes_on(gated, monkeypatch, caplog):
    live = gated()
    create = live.openai().completions.create
    live.gate.allow(1)
    stream = create(model="tiny", prompt="a", stream=True, extra_body=LONG)
    with monkeypatch.context() as patch:
        patch.setattr(live.gate, "_forward", lambda _: 1 / 0)
        live.gate.allow()
        with pytest.raises(openai.APIError, match="see its log"):
            list(stream)
        with pytest.raises(openai.InternalServerError):
            create(model="tiny", prompt="a")
    assert "ZeroDivisionError" in caplog.text
    assert create(model="tiny", prompt="a", seed=1).choices and not live.lm.scheduler.busy


def test_shutting_down_lets_accepted_requests_finish(gated):
    live = gated(drain_seconds=600)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(live.complete, **LONG)
        live.gate.wait()
        live.server.should_exit = True
        live.until(lambda: not live.server.servers[0].is_serving())
        live.gate.allow()
        assert answer.result().json()["usage"]["completion_tokens"] == 60


@pytest.mark.parametrize(("sent", "drain_seconds"), [(signal.SIGTERM, 0), (signal.SIGINT, 600)])
def test_a_stream_that_is_cut_short_by_a_signal_is_told_so(gated, caplog, sent, drain_seconds):
    live = gated(drain_seconds=drain_seconds)
    with live.connect() as stalled:
        stalled.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        live.gate.allow(1)
        stream = live.openai().completions.create(model="tiny", prompt="a", stream=True, extra_body=LONG)
        live.server.handle_exit(sent, None)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert stalled.recv(100) == b"" and "Traceback" not in caplog.text


def test_metrics_count_requests_and_tokens(start, tiny):
    live = start({"tiny": tiny})
    live.complete(prompt=["ab", "cde"], max_tokens=7, ignore_eos=True)
    live.complete(n=0)
    assert [live.metric(f"glassgpt_{kind}_tokens_total", model="tiny") for kind in ("prompt", "generated")] == [5, 14]
    assert [live.metric("glassgpt_requests_total", route="/v1/completions", status=s) for s in ("200", "400")] == [1, 1]
    assert live.metric("glassgpt_first_token_seconds_count") == live.metric("glassgpt_request_seconds_count") == 1
