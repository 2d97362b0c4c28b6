import queue
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from glassgpt.server.serving import Server, listen
from glassgpt.server.settings import Settings


class Live:
    """A real server on a free loopback port."""

    def __init__(self, server, url, http):
        self.server, self.url, self.http = server, url, http
        self.workers = server.app.state.workers


@contextmanager
def running(models, **settings):
    settings, urls = Settings(port=0, **{"drain_seconds": 1, "stall_seconds": 600, **settings}), queue.Queue()
    server = Server(models, settings, urls.put)
    thread = threading.Thread(target=server.run, args=[[listen(settings)]], daemon=True)
    thread.start()
    url = urls.get(timeout=300)
    try:
        with httpx.Client(base_url=url, timeout=300, trust_env=False, verify=False) as http:  # no certificates to load
            yield Live(server, url, http)
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def serve():
    """serve({"name": model}, **settings) starts a server that lasts until the end of the test file."""
    with ExitStack() as stack:
        yield lambda models, **settings: stack.enter_context(running(models, **settings))
