"""How the two stores are used (section 5.1 of the paper)."""

from dataclasses import dataclass

from cumulon.tiles.errors import BadValueError

IO_POLICIES = ("write-home+cache", "write-home", "write-primary+cache", "write-primary")


@dataclass(frozen=True)
class StorePolicy:
    io: str = IO_POLICIES[0]
    storage_primaries: bool = False
    """While there are transient nodes, primary nodes take no share of a job."""

    def __post_init__(self) -> None:
        if self.io not in IO_POLICIES:
            raise BadValueError(
                f"unknown I/O policy {self.io!r}: choose from {', '.join(IO_POLICIES)}"
            )

    @property
    def writes_home(self) -> bool:
        """Otherwise transient nodes write to the primary store."""
        return self.io.startswith("write-home")

    @property
    def caches_reads(self) -> bool:
        """Whether a store keeps what it reads from the other."""
        return self.io.endswith("+cache")


DEFAULT_POLICY = StorePolicy()
