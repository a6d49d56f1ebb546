"""A durable store of packs at a URL or in a folder, which the nodes read and write themselves."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import NamedTuple

from cumulon.runtime.durable import pack
from cumulon.runtime.durable.pack import Pack, PackIndex
from cumulon.tiles.io.locations import as_local, is_url
from cumulon.tiles.io.remote_folder import CONCURRENT_REQUESTS, Content, RemoteFolder
from cumulon.tiles.io.traffic import Traffic, record
from cumulon.tiles.sparse import AnyTile, in_standard_layout
from cumulon.tiles.store.tile_store import TileKey

_HEAD_BYTES = 4096


class Leftovers(NamedTuple):
    """What an unfinished run has stored."""

    packs: list[Pack]
    verdicts: list[bool]


@dataclass(frozen=True)
class ObjectStore:
    """A pack appears whole or not at all, and never changes. One of another run is ignored."""

    folder: RemoteFolder
    run: str
    verdicts: tuple[bool, ...] = ()
    """Those that the next packs record."""
    is_relayed: bool = False
    """The node cannot reach the folder, so it hands each pack to the driver."""

    def put_all(self, tiles: Iterable[tuple[TileKey, AnyTile]]) -> Pack:
        standard = {key: in_standard_layout(tile) for key, tile in tiles}
        made, content = pack.encode(self.run, self.verdicts, standard)
        if self.is_relayed:
            return made._replace(content=content.to_pybytes())
        self.write_pack(made.name, content)
        return made

    def write_pack(self, name: str, content: Content) -> None:
        self.folder.write(name, content)
        self._count_on_disk(Traffic(bytes_written=len(content)))

    def read_pack(self, name: str) -> bytes | None:
        content = self.folder.read(name)
        self._count_on_disk(Traffic(bytes_read=len(content or b"")))
        return content

    def after(self, verdicts: Iterable[bool]) -> "ObjectStore":
        return replace(self, verdicts=tuple(verdicts))

    def leave_token(self) -> bool:
        """Write a file by which a node can tell that it has the same folder."""
        self.folder.write(f".seen-{self.run}", b"")
        return True

    def require_access(self) -> None:
        """Raises an error unless this process can read and write here."""
        if self.folder.read(f".seen-{self.run}") is None:
            raise FileNotFoundError
        self.leave_token()

    def leftovers(self) -> Leftovers:
        names = [name for name in self.folder.listing() if name.endswith(".arrow")]
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as threads:
            reads = [threads.submit(copy_context().run, self._index_of, name) for name in names]
        ours = [index for read in reads if (index := read.result()) and index.run == self.run]
        verdicts = max((index.verdicts for index in ours), key=len, default=[])
        # On another CPU type a loop may end otherwise, which numbers the later instances anew.
        packs = [index.pack for index in ours if index.verdicts == verdicts[: len(index.verdicts)]]
        return Leftovers(packs, verdicts)

    def _count_on_disk(self, traffic: Traffic) -> None:
        """A remote filesystem counts its own."""
        if not is_url(as_local(self.folder.url_of(""))):
            record(traffic)

    def _index_of(self, name: str) -> PackIndex | None:
        head = self.folder.read(name, 0, _HEAD_BYTES) or b""
        if len(head) == _HEAD_BYTES and (needed_bytes := pack.index_bytes(head)) > len(head):
            head += self.folder.read(name, len(head), needed_bytes) or b""
        index = pack.read_index(head)
        return index if index and index.pack.name == name else None
