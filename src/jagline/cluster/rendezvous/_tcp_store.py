"""The key-value store at a job's address: hosting it, or connecting to whoever does."""

import errno
import ipaddress
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Literal

import torch.distributed as dist

from jagline.cluster.rendezvous._roll_call import Waiting
from jagline.util._errors import JaglineError

Hosting = Literal["must", "may", "not"]  # "may": if the address is this machine's, and no other process was first

_REQUEST_LIMIT = timedelta(seconds=60)
_hosted: dict[tuple[str, int], dist.Store] = {}  # for the life of the process, since a slower member may still read


def tcp_store(host: str, port: int, hosting: Hosting, waiting: Waiting, *, one_machine: bool) -> dist.Store:
    if (host, port) not in _hosted and hosting != "not" and (listener := _listen(host, port, hosting, one_machine)):
        local = "localhost" if listener.getsockname()[0] in ("0.0.0.0", "::") else host
        _hosted[host, port] = dist.TCPStore(
            local, port, None, True, _REQUEST_LIMIT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    if (host, port) in _hosted:
        return _hosted[host, port]
    waiting.until(lambda: _is_listening(host, port), lambda: ["the process that listens"])
    return waiting.reply_to(lambda: dist.TCPStore(host, port, None, False, _REQUEST_LIMIT))


def is_loopback(host: str) -> bool:
    """By its spelling. Another name may mean loopback on its own machine and a real address on the others."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _listen(host: str, port: int, hosting: Hosting, one_machine: bool) -> socket.socket | None:
    """On the named address alone, unless other machines could not reach this one there.

    Debian maps a machine's own name to 127.0.1.1, and behind NAT the address is not the machine's at all.
    """
    family = socket.AF_INET
    try:
        family, *_, (address, *_) = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        is_only_local = is_loopback(str(address)) and not (is_loopback(host) or one_machine)
        return socket.create_server(("" if is_only_local else host, port), family=family)
    except OSError as error:
        if hosting == "may" or error.errno == errno.EADDRINUSE:
            return None
        is_foreign = error.errno == errno.EADDRNOTAVAIL or isinstance(error, socket.gaierror)
        if one_machine or not is_foreign:
            remedy = "set MASTER_ADDR to 127.0.0.1" if is_foreign else "choose another MASTER_PORT"
            raise JaglineError(f"cannot listen at {host}:{port}: {error.strerror}; {remedy}") from error
    return socket.create_server(("", port), family=family)


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=2):
        return True
    return False
