"""Dropping clients that hold a connection without using it. uvicorn would wait for them for ever.

`Connection` extends a class that uvicorn does not document, which is why its version has an upper pin.
"""

import asyncio
import os
import socket
import sys
from typing import Any

import h11
import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 4096
ACCEPTED_AT_ONCE = 8
SPARE_FILES = 96  # for the program's own files, and for connections that are accepted and not yet counted
LEAST_PROGRESS = 2**14  # bytes that a client must send or read in each `stall_seconds` that it is waited for


class Connections:
    """The open connections. Past the limit, the one that has been idle or slow for longest makes room."""

    def __init__(self, stall_seconds: float) -> None:
        self.stall_seconds, self.limit = stall_seconds, connection_limit()
        self.open: dict[Connection, None] = {}  # in the order of their last progress

    def add(self, connection: "Connection") -> None:
        self.open[connection] = None
        if len(self.open) > self.limit:
            next(other for other in self.open if other.clients_turn).drop()  # the new one, if all others are working

    def note_progress(self, connection: "Connection") -> None:
        if connection in self.open:
            self.open[connection] = self.open.pop(connection)

    def drop_all(self) -> None:
        for connection in list(self.open):
            connection.drop()


def connection_limit() -> int:
    """Fewer than the process may open: at its limit, accepting fails over and over, and nobody is served."""
    if sys.platform == "win32" or (files := os.sysconf("SC_OPEN_MAX")) < 0:
        return MAX_CONNECTIONS
    return max(16, min(MAX_CONNECTIONS, files - psutil.Process().num_fds() - SPARE_FILES))


class Connection(H11Protocol):
    def __init__(self, peers: Connections, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self.peers = peers
        self._moved = 0  # bytes since the last progress
        self._stalled = False  # whether it was the client's turn at the last look, with no progress since

    @property
    def clients_turn(self) -> bool:
        """Whether the server is waiting for the client to send or to read."""
        return self.transport.get_write_buffer_size() > 0 or self.conn.their_state in (h11.IDLE, h11.SEND_BODY)

    def drop(self) -> None:
        self.peers.open.pop(self, None)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._watch()
        self.peers.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.peers.open.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._moved += len(data)
        super().data_received(data)
        if self._moved >= LEAST_PROGRESS or not self.clients_turn:
            self._progress()

    def resume_writing(self) -> None:
        """The client has read a buffer's worth, which is over LEAST_PROGRESS."""
        super().resume_writing()
        self._progress()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._progress()

    def _progress(self) -> None:
        self._moved, self._stalled = 0, False
        self.peers.note_progress(self)

    def _watch(self) -> None:
        if self._stalled and self.clients_turn:
            self.drop()
        else:
            self._stalled = self.clients_turn
            self._timer: asyncio.TimerHandle = self.loop.call_later(self.peers.stall_seconds, self._watch)
