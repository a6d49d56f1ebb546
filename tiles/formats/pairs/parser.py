"""What the readers of edges and triplets give, whether the file is text or Parquet."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from cumulon.tiles.formats.entries.parts import Entries, Labels, Stretch
from cumulon.tiles.formats.pairs.ids import as_positions, positions_among
from cumulon.tiles.grid import Tile


class Pairs(NamedTuple):
    """Some rows of a file."""

    ids: tuple[Any, Any]
    values: Tile | None
    missing_cells: int = 0

    def as_entries(self, labels: Labels) -> Entries:
        if labels:
            rows, columns = map(positions_among, (labels[0], labels[-1]), self.ids)
        else:
            rows, columns = (as_positions(ids)[0] for ids in self.ids)
        return Entries(rows, columns, self.values)


@dataclass(frozen=True)
class PairParser(ABC):
    @abstractmethod
    def pairs(self, block: Any) -> Pairs: ...

    @abstractmethod
    def describe(self, block: Any, row: int) -> tuple[str, list[str]]:
        """For a message: the place of one of the block's rows, and its ids as they are written."""

    def entries(self, blocks: Iterable[Any], labels: Labels) -> Iterator[Entries]:
        return (self.pairs(block).as_entries(labels) for block in blocks)


class RawPairs(NamedTuple):
    """A block that is read, and not yet parsed."""

    stretch: Stretch
    parser: PairParser
    block: Any

    def parsed(self) -> tuple["RawPairs", Pairs]:
        with self.stretch.file.reading():
            return self, self.parser.pairs(self.block)

    def describe(self, row: int) -> tuple[str, list[str]]:
        return self.parser.describe(self.block, row)
