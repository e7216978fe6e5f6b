"""TCP addresses, as users write them and as ZeroMQ wants them."""

import re
import socket

from lagrad.errors import BadInput


def tcp_endpoint(address: str) -> str:
    """
    >>> tcp_endpoint("node1:5555"), tcp_endpoint(":5555"), tcp_endpoint("tcp://[::1]:5555")
    ('tcp://node1:5555', 'tcp://*:5555', 'tcp://[::1]:5555')
    """
    match = re.fullmatch(r"(?:tcp://)?(?:(\[[\w:.%]+\]|[\w.*-]*):)?(\d+)", address.strip())
    if not match or int(match[2]) > 65535:
        raise BadInput(f"{address!r} is not an address: write HOST:PORT, such as 10.0.0.1:5555")
    return f"tcp://{match[1] or '*'}:{match[2]}"


def bindable(endpoint: str) -> str:
    """The endpoint with its name resolved, since libzmq binds only addresses.

    The host's own name means all interfaces where it stands for a loopback address, as on Debian.
    """
    host, port = _host_and_port(endpoint)
    if not endpoint.startswith("tcp://") or host == "*" or "[" in host:
        return endpoint
    address = _resolve(host)
    own_name = (
        host in (socket.gethostname(), socket.gethostname().partition(".")[0]) or address == "127.0.1.1"
    )
    widen = own_name and host not in (address, "localhost") and address.startswith(("127.", "[::1]"))
    return f"tcp://{'*' if widen else address}:{port}"


def needs_ipv6(endpoint: str) -> bool:
    """Whether only IPv6 leads there. Raises `OSError` for a name that is not known."""
    host, _ = _host_and_port(endpoint)
    return endpoint.startswith("tcp://") and ("[" in host or "[" in _resolve(host))


def greets(endpoint: str) -> bool:
    """Whether ZeroMQ answers there. A forwarded port with nothing behind it fails handshakes too."""
    host, port = _host_and_port(endpoint)
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=2) as probe:
            return probe.recv(1) == b"\xff"
    except OSError:
        return False


def _resolve(host: str) -> str:
    """An IPv4 address of `host` if it has one, and otherwise an IPv6 address in brackets."""
    found = socket.getaddrinfo(host.encode(), 0, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return str(address[0]) if family == socket.AF_INET else f"[{address[0]}]"


def _host_and_port(endpoint: str) -> tuple[str, str]:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return host, port
