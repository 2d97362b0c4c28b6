import math
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from json import dumps

import pytest
from support import tiny_model
from tokenizers import models, pre_tokenizers

import glassgpt
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer


class Live:
    """A real server on a free loopback port."""

    def __init__(self, server, url, http):
        self.server, self.url, self.http = server, url, http
        self.workers = server.app.state.workers

    def openai(self, api_key="none"):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=self.http)

    def complete(self, **body):
        return self.http.post("/v1/completions", json=body)

    def connect(self, body=None, path="/v1/completions"):
        """A bare connection, for clients that misbehave. It has posted `body`, if there is one."""
        connection = socket.create_connection(("127.0.0.1", self.http.base_url.port), timeout=300)
        if body is not None:
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            connection.sendall(f"{head}Content-Length: {len(dumps(body))}\r\n\r\n{dumps(body)}".encode())
        return connection

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    @staticmethod
    def read_until(connection, marker):
        data = b""
        while marker not in data:
            data += (chunk := connection.recv(1 << 16))
            assert chunk, data
        return data

    @staticmethod
    def until(condition):
        for _ in range(20_000):
            if condition():
                return
            time.sleep(0.003)
        pytest.fail("the condition never came true")


@contextmanager
def running(models, **settings):
    import httpx

    from glassgpt.server.serving import Server
    from glassgpt.server.settings import Settings

    server = Server(models, Settings(**{"port": 0, "drain_seconds": 1, "stall_seconds": 600, **settings}))
    url = server.start()
    try:
        with httpx.Client(base_url=url, timeout=300, trust_env=False, verify=False) as http:  # no certificates to load
            yield Live(server, url, http)
    finally:
        server.stop()


@pytest.fixture(scope="module")
def serve():
    """serve({"name": model}, **settings) starts a server that lasts until the end of the test file."""
    with ExitStack() as stack:
        yield lambda models, **settings: stack.enter_context(running(models, **settings))


@pytest.fixture
def start():
    """Like `serve`, until the end of the test."""
    with ExitStack() as stack:
        yield lambda models, **settings: stack.enter_context(running(models, **settings))


class Gate:
    """Holds a model before each forward pass until the test lets it through, so that no test depends on speed."""

    def __init__(self, lm):
        self.passes = []  # the segments of each
        self._allowed, self._held, self._change = 0, False, threading.Condition()
        self._forward, lm.backend.forward = lm.backend.forward, self._hold

    def _hold(self, segments, *rest):
        with self._change:
            self._held = True
            self._change.notify_all()
            self._change.wait_for(lambda: self._allowed > 0)
            self._allowed -= 1
            self._held = False
        self.passes.append(segments)
        return self._forward(segments, *rest)

    def allow(self, count=math.inf):
        with self._change:
            self._allowed += count
            self._change.notify_all()

    def wait(self):
        """Until the model has used up its passes and asks for another."""
        with self._change:
            assert self._change.wait_for(lambda: self._held and not self._allowed, 300)


@pytest.fixture
def gated(start):
    """gated(**settings) starts a server whose model, `live.lm`, is behind `live.gate`."""
    with ExitStack() as stack:

        def start_gated(context_length=64, **settings):
            lm = tiny_model(load={"drafts": False}, context_length=context_length)
            live = start({"tiny": lm}, **settings)
            live.lm, live.gate, live.worker = lm, Gate(lm), live.workers["tiny"]
            stack.callback(live.gate.allow)
            return live

        yield start_gated


@pytest.fixture(scope="session")
def bytewise():
    """A tiny model with a token for each byte, so that most characters span several."""
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), END_OF_TEXT]
    tokenizer = Tokenizer.from_bpe(models.BPE({piece: i for i, piece in enumerate(vocabulary)}, []))
    return tiny_model(tokenizer=tokenizer)


@pytest.fixture(scope="session")
def tuned(bytewise):
    """A tiny model with an instruction template."""
    template = {"instruction": "Q: {instruction}\nA:", "instruction_with_input": "Q: {instruction} {input}\nA:"}
    lm = tiny_model(1, context_length=128, tokenizer=bytewise.tokenizer)
    return glassgpt.Model(replace(lm.checkpoint, template=template), lm.backend)
