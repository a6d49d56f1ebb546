"""The coordinator's index of the packs in the object store. A loss of nodes leaves it as it is."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from cumulon.plans.physical.layout import Unrolled
from cumulon.plans.physical.lineage import needed_existing_tiles
from cumulon.runtime.durable.pack import Pack
from cumulon.tiles.grid import Mask


class StoredTiles:
    def __init__(self, run: Unrolled, packs: Iterable[Pack] = ()) -> None:
        self._run = run
        self._packs: defaultdict[int, dict[str, Pack]] = defaultdict(dict)
        for pack in packs:
            self.add(pack)

    def __contains__(self, instance: int) -> bool:
        return instance in self._packs

    @property
    def newest(self) -> int | None:
        """The instance after which a resumed run would go on."""
        return max(self._packs, default=None)

    @property
    def tile_counts(self) -> dict[int, int]:
        """By instance."""
        return {m: sum(len(p.tiles) for p in packs.values()) for m, packs in self._packs.items()}

    def add(self, pack: Pack) -> None:
        self._packs[pack.instance][pack.name] = pack

    def forget(self, pack: Pack) -> None:
        self._packs[pack.instance].pop(pack.name, None)
        if not self._packs[pack.instance]:
            del self._packs[pack.instance]

    def mask(self, instance: int) -> Mask:
        """By (layer, row, column)."""
        layers = self._run.written_layers(instance).stop
        stored = np.zeros((layers, *self._run.grid(instance).counts), bool)
        for pack in self._packs.get(instance, {}).values():
            stored[*pack.tiles.T] = True
        return stored

    def packs_with(self, instance: int, wanted: Mask) -> list[Pack]:
        """Packs that hold the wanted tiles, each listing only those that it is to give."""
        found, wanted = [], wanted.copy()
        for pack in sorted(self._packs[instance].values(), key=lambda p: p.tiles[0, 1:].tolist()):
            if len(tiles := pack.tiles[wanted[*pack.tiles.T]]):
                found.append(pack._replace(tiles=tiles))
                wanted[*tiles.T] = False
        return found

    def take_unneeded(self) -> list[Pack]:
        """Forget and return the packs that neither a recovery nor a resumed run could need."""
        if (newest := self.newest) is None:
            return []
        # A resumed run repeats the jobs after the newest stored instance, so their operands count.
        later = self._run.history.instances[newest + 1 :]
        read_again = {m for instance in later for m in instance.operands.values() if m <= newest}
        needed = needed_existing_tiles(self._run, self.mask, read_again)
        unneeded = [m for m in self._packs if m != newest and not np.any(needed.get(m, False))]
        return [pack for instance in unneeded for pack in self._packs.pop(instance).values()]
