"""Where the server listens, whom it answers, and how long it waits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Annotated

from glassgpt.errors import GlassGPTError, check_int, check_number, require
from glassgpt.flags import Flag

_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}", re.ASCII)


@dataclass(frozen=True)
class Settings:
    host: Annotated[str, Flag("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Flag("The port to listen on; 0 takes any free one.")] = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_hosts: Sequence[str] = ()  # more names that clients may call this server by
    max_queue: Annotated[int, Flag("How many sequences may wait for one model.")] = 1024
    stall_seconds: float = 30  # how long a client may take to send or read a few kilobytes
    # Under the 30 s after which Kubernetes kills a process.
    drain_seconds: Annotated[float, Flag("How many seconds open requests get to finish after SIGTERM.")] = 25

    def __post_init__(self) -> None:
        check_int("port", self.port, 0, 65535)
        check_int("max_queue", self.max_queue, 1)
        check_number("stall_seconds", self.stall_seconds, 0.01, 86_400)
        check_number("drain_seconds", self.drain_seconds, 0, 86_400)
        if not isinstance(self.allow_hosts, list | tuple | set):  # a string would allow each of its letters
            raise GlassGPTError(f"`allow_hosts` must be a list of names, not {self.allow_hosts!r}")
        for name in (self.host, *self.allow_hosts):
            if not (isinstance(name, str) and (as_address(name) or _HOST_NAME.fullmatch(name))):
                raise GlassGPTError(f"{name!r} is not a host name or an IP address; leave out any http:// and port")
        if self.api_key is not None and not (isinstance(self.api_key, str) and re.fullmatch("[!-~]+", self.api_key)):
            raise GlassGPTError("the API key must be one or more ASCII letters, digits or signs, without spaces")
        if self.api_key is None and not is_loopback(self.host):
            raise GlassGPTError(f"other machines can reach {self.host}: set `api_key`")

    def answers_to(self, name: str) -> bool:
        """A web page can point a name of its own at this server, so unknown names are refused. It cannot an address."""
        if is_loopback(name) or name in map(str.lower, (self.host, *self.allow_hosts)):
            return True
        return as_address(name) is not None and not is_loopback(self.host)


def require_server(purpose: str) -> None:
    """Call it before importing the rest of the server."""
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require(module, "serve", purpose)


def as_address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    address = as_address(name)
    return address.is_loopback if address else name.lower() == "localhost"
