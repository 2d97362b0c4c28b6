"""Starting servers on loopback, and a client that takes little of the cores that it shares with them."""

import asyncio
import json
import re
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple


class Running(NamedTuple):
    process: subprocess.Popen
    port: int
    log: Path  # all that it has printed


class Reply(NamedTuple):
    status: int
    data: bytes  # as it was on the wire, head included
    first_event: float | None  # seconds until a stream's first event

    @property
    def body(self):
        return self.data.partition(b"\r\n\r\n")[2]

    @property
    def tokens(self):
        return int(re.findall(rb'"completion_tokens":\s*(\d+)', self.data[-2000:])[-1])

    @property
    def streamed_json(self):
        """The text of a streamed completion, parsed."""
        events = [json.loads(event) for event in re.findall(rb"^data: (\{.*)$", self.body, re.MULTILINE)]
        return json.loads("".join(choice["text"] for event in events for choice in event["choices"]))


def glassgpt_server(model, *options):
    return started([sys.executable, "-m", "glassgpt", "serve", "--model", model, *options])


@contextmanager
def started(command):
    """Run a server on a port of its own choice, and wait until it is healthy."""
    command = [*map(str, command), "--host", "127.0.0.1", "--port", "0"]
    with NamedTemporaryFile() as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            log = Path(file.name)
            while not (port := ready_port(log)):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield Running(process, port, log)
        finally:
            process.terminate()


def ready_port(log):
    address = re.search(rb"http://127\.0\.0\.1:([1-9]\d*)\D", log.read_bytes())
    if address and asyncio.run(call(int(address[1]), message("/health"))).status == 200:
        return int(address[1])
    return None


def message(path, body=None):
    """A whole HTTP request: a GET, or a POST of bytes or of a value as JSON."""
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
    if body is None:
        return f"{head}\r\n".encode()
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


@asynccontextmanager
async def sent(port, data):
    """Send bytes and yield the reader. Leaving the block hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(data)
        yield reader
    finally:
        writer.transport.abort()


async def call(port, request):
    """Events are not parsed as they come, so a server that sends more of them does not pay for the client's work."""
    start, data, first_event = time.perf_counter(), b"", None
    async with sent(port, request) as reader:
        while first_event is None and (chunk := await reader.read(1 << 16)):
            data += chunk
            if b"data: {" in data:
                first_event = time.perf_counter() - start
        data += await reader.read()
    return Reply(int(data[9:12]), data, first_event)
