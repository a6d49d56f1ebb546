"""Makes a persisted matrix an input of a run on one node, without copying what is there."""

from collections.abc import Sequence
from contextlib import suppress

from cumulon.runtime.persisted import ALL_COPIES_LOST, Persisted
from cumulon.runtime.protocol import PersistedInput, ReplicationTargets, Rereplicate
from cumulon.runtime.routes import Route
from cumulon.runtime.worker.run_tiles import RunTiles, TileUnavailable
from cumulon.tiles.block_builder import assemble
from cumulon.tiles.errors import RunError
from cumulon.tiles.grid import Region
from cumulon.tiles.sparse import AnyTile, compact_with_zeros
from cumulon.tiles.store.tile_store import WHOLE, TileKey


def load_persisted(
    tiles: RunTiles, durable: RunTiles, wanted: PersistedInput, targets: ReplicationTargets
) -> None:
    """`durable` is this node's part of the run that made the matrix."""
    instance, grid, source, indices, rereplicate = wanted
    assert isinstance(source, Persisted)
    for index in indices:
        key, region = TileKey(instance, WHOLE, *index), grid.region(*index)
        own = TileKey(source.matrix, WHOLE, *index)
        needs_copy = rereplicate and not rereplicate.tiles.isdisjoint(source.tiles_in(region))
        may_share = grid == source.grid and not (needs_copy or targets.mirror)
        if may_share and tiles.store.share(key, durable.store, own):
            continue
        if needs_copy or (tile := tiles.store.take_spare(key)) is None:
            tile = _read(durable, source, region, rereplicate)
        tiles.put(key, tile, targets)


def _read(
    durable: RunTiles, source: Persisted, region: Region, rereplicate: Rereplicate | None
) -> AnyTile:
    overlaps, found = source.overlaps(region), []
    for at, _, _ in overlaps:
        key = TileKey(source.matrix, WHOLE, *at)
        found.append(_from_any(durable, key, source.holders[at]))
        if rereplicate and at in rereplicate.tiles:
            durable.put(key, found[-1], ReplicationTargets(rereplicate.mirror))
    durable.confirm_copies()
    if len(overlaps) == 1 and source.grid.region(*overlaps[0].tile) == region:
        return found[0]
    pieces = zip(overlaps, found, strict=True)
    if source.density is None:
        return assemble(region, source.dtype, pieces)
    return compact_with_zeros(assemble(region, source.dtype, pieces, sparse=True))


def _from_any(tiles: RunTiles, key: TileKey, holders: Sequence[str]) -> AnyTile:
    for holder in holders:
        with suppress(TileUnavailable):
            return tiles.obtain(key, Route(holder, None)).result()
    raise RunError(ALL_COPIES_LOST)
