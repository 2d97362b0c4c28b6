"""The app on a socket: starting, dropping stalled clients, and draining."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from glassgpt.api import Model
from glassgpt.errors import GlassGPTError
from glassgpt.server.app import create_app
from glassgpt.server.errors import ApiError
from glassgpt.server.settings import Settings


def listen(settings: Settings) -> socket.socket:
    """Take the port. It is a step of its own so that a busy port is reported before any model is loaded."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise GlassGPTError(
            f"cannot listen on {settings.host} port {settings.port} ({cause}); choose another --host or --port"
        ) from None


class Server(uvicorn.Server):
    """`run([listen(settings)])` serves until SIGTERM, Ctrl-C or `should_exit`. `on_ready` is given the URL."""

    def __init__(self, models: Mapping[str, Model], settings: Settings, on_ready: Callable[[str], Any] = print) -> None:
        self.app, self.settings, self.on_ready = create_app(models, settings), settings, on_ready
        self.interrupted = False
        for model in models.values():
            model.generate([0], 16, temperature=0, ignore_eos=True)  # loads the kernels and prepares the draft model
        config = uvicorn.Config(
            self.app,
            http=partial(Connection, stall_seconds=settings.stall_seconds),  # type: ignore[arg-type]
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

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        self.on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self.interrupted |= sig == signal.SIGINT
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
        for worker in self.app.state.workers.values():
            worker.fail_all(ApiError(503, "the server is shutting down; send the request again", code="shutting_down"))
        await asyncio.sleep(0.5)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class Connection(H11Protocol):
    """uvicorn waits for ever on a client that stops in the middle of sending or reading. This drops it."""

    def __init__(self, *, stall_seconds: float, **rest: Any) -> None:
        super().__init__(**rest)
        self.stall_seconds = stall_seconds
        self.received = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._watch(None)

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self, before: tuple[int, int] | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        clients_turn = unsent or self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        progress = (self.received, unsent) if clients_turn else None
        if progress and progress == before:
            self.transport.abort()
        else:
            self._timer: asyncio.TimerHandle = self.loop.call_later(self.stall_seconds, self._watch, progress)
