"""The hosts of a job that `launch` starts, and their addresses. Imports no JAX."""

import dataclasses
import ipaddress
import os
import socket

from meshwright.distributed.membership import LOOPBACK
from meshwright.errors import Error, whole_number

_ADDRESS = "MESHWRIGHT_ADDRESS"


@dataclasses.dataclass(frozen=True)
class Hosts:
    """This is host number `rank` of `count`. They meet at `coordinator`, `host:port` of rank 0."""

    count: int = 1
    rank: int | None = None
    coordinator: str | None = None

    def __post_init__(self) -> None:
        if whole_number("hosts", self.count) > 1 and None in (self.rank, self.coordinator):
            raise Error(
                f"--hosts {self.count} needs --rank, from 0 to {self.count - 1}, and "
                "--coordinator HOST:PORT, where HOST is the address of rank 0."
            )
        if self.rank is not None and whole_number("rank", self.rank, least=0) >= self.count:
            raise Error(f"--rank {self.rank} needs --hosts above it, and that is {self.count}.")
        if self.coordinator is not None:
            _split(self.coordinator)

    def addresses(self) -> tuple[str, str]:
        """Where the coordinator listens, as `ip:port`, and the IP at which others reach us."""
        if self.coordinator is None:
            with socket.create_server((LOOPBACK, 0)) as probe:
                return f"{LOOPBACK}:{probe.getsockname()[1]}", LOOPBACK
        name, port = _split(self.coordinator)
        try:
            ip = socket.gethostbyname(name)
            if not self.rank:
                socket.create_server((ip, port)).close()
            with socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.connect((ip, port))  # This picks the route, and sends nothing.
                own = probe.getsockname()[0]
        except (OSError, UnicodeError) as error:
            raise Error(
                f"Cannot use the coordinator '{self.coordinator}': {error}.\nGive an IPv4 address "
                "of the host with --rank 0 that all the hosts reach, and a port that is free there."
            ) from None
        if (
            self.count > 1
            and ipaddress.ip_address(ip).is_loopback
            and name not in (ip, "localhost")
        ):
            raise Error(
                f"Here '{name}' stands for {ip}, which other hosts cannot reach. "
                "Give --coordinator the IP address of the host with --rank 0."
            )
        return f"{ip}:{port}", os.environ.get(_ADDRESS, own)


def own_address() -> str:
    """The IP at which others reach this host, where the coordinator's is not known."""
    name = os.environ.get(_ADDRESS) or socket.gethostname()
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError) as error:
        raise Error(
            f"This host's name '{name}' has no address: {error}. "
            f"Set {_ADDRESS} to the IP address at which the other hosts reach it."
        ) from None


def _split(coordinator: str) -> tuple[str, int]:
    name, _, port = coordinator.partition(":")
    if not (name and port.isdecimal() and 0 < int(port) < 2**16):
        raise Error(f"--coordinator '{coordinator}' is not HOST:PORT, such as 10.0.0.1:29500.")
    return name, int(port)
