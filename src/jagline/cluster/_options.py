"""`Cluster`: parameter servers, and jobs whose processes are started by hand."""

from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from jagline.util._errors import JaglineError, require_count


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Processes beyond this machine's workers.

    Args:
        servers: Processes that hold the rows of split tables and do nothing else. Without any, the workers hold them.
            Under a launcher they are its last ranks.
        role: What this process is, in a job of `workers` workers and `servers` servers that are each started by hand.
        address: HOST:PORT where those processes meet. The first of them that runs on that host listens there.
    """

    servers: int = 0
    role: Literal["worker", "server"] | None = None
    address: str | None = None

    def __post_init__(self) -> None:
        require_count("servers", self.servers, least=0)
        if self.role not in (None, "worker", "server"):
            raise JaglineError(f"the role must be 'worker' or 'server', not {self.role!r}")
        if (self.role is None) != (self.address is None):
            raise JaglineError("give a role and an address together")
        if self.role == "server" and not self.servers:
            raise JaglineError("give the number of servers to every process, servers included")
        if self.address is not None:
            host_and_port(self.address)


def host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise JaglineError(f"the address must be HOST:PORT, such as 10.0.0.1:29500, not {address!r}")


def member_name(rank: int, workers: int, servers: int) -> str:
    return f"worker {rank} of {workers}" if rank < workers else f"server {rank - workers} of {servers}"
