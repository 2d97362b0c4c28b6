"""Starting and stopping a server."""

import asyncio
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest

from glassgpt.errors import GlassGPTError
from glassgpt.server.serving import Server, listen
from glassgpt.server.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions

LONG = {"prompt": "a", "max_tokens": 60, "ignore_eos": True}


def health(url):
    return httpx.get(f"{url}/health", timeout=300, trust_env=False).status_code


@pytest.mark.parametrize("interrupt", [False, True])
def test_run_works_inside_an_event_loop_as_in_a_notebook(tiny, interrupt):
    settings, seen = Settings(port=0), []

    def on_ready(url):
        seen.append((health(url), threading.current_thread()))
        if interrupt:
            raise KeyboardInterrupt
        server.should_exit = True

    async def cell():
        try:
            server.run([listen(settings)])
        except KeyboardInterrupt:
            seen.append("interrupted")

    server = Server({"tiny": tiny}, settings, on_ready)
    asyncio.run(cell())
    assert seen == [(200, threading.current_thread())] + ["interrupted"] * interrupt
    assert not server.servers[0].is_serving()


def test_a_background_server_shares_its_model_and_frees_its_port(tiny, capsys):
    server = Server({"tiny": tiny}, Settings(port=0))
    url = server.start()
    paused = tiny.stream("a", 40, seed=1, ignore_eos=True)
    first = next(paused)
    served = httpx.post(f"{url}/v1/completions", json=LONG | {"temperature": 0}, timeout=300, trust_env=False)
    assert served.json()["choices"][0]["text"] == tiny.generate(**LONG, temperature=0).text
    assert first + "".join(paused) == tiny.generate("a", 40, seed=1, ignore_eos=True).text
    server.stop()
    server.stop()
    listen(Settings(port=httpx.URL(url).port)).close()
    assert capsys.readouterr().out == ""
    with pytest.raises(GlassGPTError, match="started before"):
        server.start()


def test_models_must_be_loaded_and_named(tiny):
    for models in ({}, tiny, [tiny], {"gpt2": "gpt2"}, {1: tiny}):
        with pytest.raises(GlassGPTError, match="loaded model"):
            Server(models, Settings())


def test_a_busy_port_names_the_arguments(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(GlassGPTError, match="`host` or `port`"):
        Server({"tiny": tiny}, Settings(port=taken.getsockname()[1])).start()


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
        live.until(lambda: live.server.app.state.traffic.exchanges)
        live.gate.allow(1)
        stream = live.openai().completions.create(model="tiny", prompt="a", stream=True, extra_body=LONG)
        live.server.handle_exit(sent, None)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert stalled.recv(100).startswith(b"HTTP/1.1 503") and "Traceback" not in caplog.text


def test_every_request_open_at_the_end_of_the_drain_gets_a_503(gated):
    live = gated(drain_seconds=0)
    calls = [("/explorer/inspect", {"text": "a"}), ("/explorer/next", {"text": "b"}), ("/v1/completions", LONG)]
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback(live.gate.allow)
        answers = [pool.submit(live.http.post, path, json=body) for path, body in calls]
        live.until(lambda: live.worker.waiting() == len(calls))
        live.server.should_exit = True
        assert [answer.result().json()["error"]["code"] for answer in answers] == ["shutting_down"] * len(calls)
