"""Where the server listens, whom it answers, and how long it waits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address

from glassgpt.errors import GlassGPTError, check_int, check_number

KEY_VARIABLE = "GLASSGPT_API_KEY"


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free port
    api_key: str | None = field(default=None, repr=False)
    allow_hosts: Sequence[str] = ()  # more names that clients may call this server by
    max_queue: int = 1024  # sequences that may wait for one model
    stall_seconds: float = 30  # how long a client may neither send nor read
    drain_seconds: float = 25  # under the 30 s after which Kubernetes kills a process

    def __post_init__(self) -> None:
        check_int("port", self.port, 0, 65535)
        check_int("max_queue", self.max_queue, 1)
        check_number("stall_seconds", self.stall_seconds, 0.01, 86_400)
        check_number("drain_seconds", self.drain_seconds, 0, 86_400)
        for name in (self.host, *self.allow_hosts):
            if not (as_address(name) or re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}", name, re.ASCII)):
                raise GlassGPTError(f"{name!r} is not a host name or an IP address; leave out any http:// and port")
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise GlassGPTError("the API key must be one or more ASCII letters, digits or signs, without spaces")
        if self.api_key is None and not is_loopback(self.host):
            raise GlassGPTError(f"other machines can reach {self.host}: set a key with --api-key or {KEY_VARIABLE}")

    def answers_to(self, name: str) -> bool:
        """A web page can point a name of its own at this server, so unknown names are refused. It cannot an address."""
        if is_loopback(name) or name in map(str.lower, (self.host, *self.allow_hosts)):
            return True
        return as_address(name) is not None and not is_loopback(self.host)


def as_address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    address = as_address(name)
    return address.is_loopback if address else name.lower() == "localhost"
