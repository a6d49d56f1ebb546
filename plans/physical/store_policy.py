"""Which store is durable, and how the nodes' two stores are used (section 5.1 of the paper)."""

from dataclasses import dataclass

from cumulon.tiles.errors import BadValueError

IO_POLICIES = ("write-home+cache", "write-home", "write-primary+cache", "write-primary")
STORES = ("nodes", "bucket")


@dataclass(frozen=True)
class StorePolicy:
    io: str = IO_POLICIES[0]
    storage_primaries: bool = False
    """While there are transient nodes, primary nodes take no share of a job."""
    store: str = STORES[0]
    """Where tiles are safe from a hit. With a bucket, all nodes are alike and form one store."""

    def __post_init__(self) -> None:
        if self.io not in IO_POLICIES:
            raise BadValueError(
                f"unknown I/O policy {self.io!r}: choose from {', '.join(IO_POLICIES)}"
            )
        if self.store not in STORES:
            raise BadValueError(f"unknown store {self.store!r}: choose from {', '.join(STORES)}")
        if self.uses_bucket and (self.storage_primaries or self.io != IO_POLICIES[0]):
            raise BadValueError(
                "an I/O policy and storage primaries apply only where primary nodes are the "
                "durable store: give --store nodes, or leave them out"
            )

    @property
    def uses_bucket(self) -> bool:
        return self.store == "bucket"

    @property
    def writes_home(self) -> bool:
        """Otherwise transient nodes write to the primary store."""
        return self.io.startswith("write-home")

    @property
    def allows_batches(self) -> bool:
        """In a batch every node computes, and keeps what it writes and reads."""
        return self.io == IO_POLICIES[0] and not self.storage_primaries

    @property
    def caches_reads(self) -> bool:
        """Whether a store keeps what it reads from the other."""
        return self.io.endswith("+cache")


DEFAULT_POLICY = StorePolicy()
