"""The app on a socket: starting, in the foreground or the background, and draining."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any

import uvicorn

from glassgpt.api import Model
from glassgpt.errors import GlassGPTError
from glassgpt.server.app import create_app
from glassgpt.server.connections import ACCEPTED_AT_ONCE, Connection, Connections
from glassgpt.server.errors import ApiError
from glassgpt.server.settings import Settings

BACKLOG = 2048  # connections that the system holds until they are accepted


def listen(settings: Settings) -> socket.socket:
    """Take the port. It is a step of its own so that a busy port is reported before any model is loaded."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while attempting")[0]  # os.strerror lacks Windows' socket errors
        raise GlassGPTError(
            f"cannot listen on {settings.host} port {settings.port} ({cause}); choose another `host` or `port`"
        ) from None


class Server(uvicorn.Server):
    """Serves models by name: `run` blocks, and `start` does not. `on_ready` is given the URL."""

    def __init__(self, models: Mapping[str, Model], settings: Settings, on_ready: Callable[[str], Any] = print) -> None:
        self.models, self.settings, self.on_ready = models, settings, on_ready
        self.app, self.url = create_app(models, settings), ""
        self.connections = Connections(settings.stall_seconds)
        self.app.state.traffic.most_working = self.connections.limit * 7 // 8
        self.interrupted = False
        self._listening, self._ended = Future[None](), Future[None]()  # of a server on a thread of its own
        config = uvicorn.Config(
            self.app,
            http=partial(Connection, self.connections),  # type: ignore[arg-type]
            backlog=ACCEPTED_AT_ONCE,
            loop="asyncio",
            ws="none",
            lifespan="on",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=30,  # longer than clients keep theirs, so that it is they who close an idle connection
        )
        super().__init__(config)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Warm the models up, and serve until SIGTERM, Ctrl-C or `should_exit`."""
        sockets = sockets or [listen(self.settings)]
        for model in self.models.values():
            model.warm_up()
        if not in_event_loop():
            super().run(sockets)
            return
        try:  # a notebook's cell, whose thread cannot run a second loop
            self._start(sockets)
            self.on_ready(self.url)
            while not wait([self._ended], 0.2).done:  # on Windows, Ctrl-C does not end an unlimited wait
                pass
        finally:
            self.stop()

    def start(self) -> str:
        """Serve from a background thread, without warming up. Returns the URL."""
        if self._listening.done():
            raise GlassGPTError("this server has been started before; make a new one")
        self._start([listen(self.settings)])
        return self.url

    def stop(self) -> None:
        """End the open requests as Ctrl-C does, and wait for a background thread to finish."""
        self.should_exit = self.interrupted = True
        if self._ended.running():
            self._ended.result()

    def _start(self, sockets: list[socket.socket]) -> None:
        def serve() -> None:
            try:
                uvicorn.Server.run(self, sockets)
                self._ended.set_result(None)
            except BaseException as error:
                self._ended.set_exception(error)

        self._ended.set_running_or_notify_cancel()
        threading.Thread(target=serve, name="glassgpt server", daemon=True).start()
        for future in wait([self._listening, self._ended], return_when=FIRST_COMPLETED).done:
            future.result()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        for listener in sockets:
            listener.listen(BACKLOG)  # asyncio has one number for the system's queue and for how many it takes at once
        host, port = sockets[0].getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._listening.set_result(None)
        if not self._ended.running():  # a notebook shows what is printed under the cell of the thread that prints it
            self.on_ready(self.url)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn raises a signal again once it has drained. That is right for Ctrl-C, but SIGTERM is a normal end."""
        if sig == signal.SIGINT:
            super().handle_exit(sig, frame)
            self.interrupted = True
        self.should_exit = True
        self.force_exit = False  # uvicorn's answer to a second Ctrl-C prints tracebacks, and is hardly sooner

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_stragglers())
        await super().shutdown(sockets)  # stops listening, and waits for the open requests
        ending.cancel()

    async def _end_stragglers(self) -> None:
        """After the time for draining, or at once on Ctrl-C, tell clients why their requests end, and then hang up."""
        deadline = monotonic() + self.settings.drain_seconds
        while not self.interrupted and monotonic() < deadline:
            await asyncio.sleep(0.05)
        traffic = self.app.state.traffic
        traffic.interrupt(ApiError(503, "the server is shutting down; send the request again", code="shutting_down"))
        await asyncio.sleep(0.5)
        self.connections.drop_all()


def in_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
