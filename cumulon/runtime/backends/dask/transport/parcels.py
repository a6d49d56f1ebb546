"""A tile as part of a message between workers."""

import pickle
from typing import Any

import numpy as np
from distributed.protocol.serialize import to_serialize

from cumulon.runtime.worker.run_tiles import TileUnavailable
from cumulon.tiles.sparse import AnyTile

_SPACER = np.zeros(1)


def parcel(tile: AnyTile) -> dict[str, Any]:
    """Dask reads a message's first array in behind its header, unaligned, so that it would have to
    be copied. Later arrays get buffers of their own."""
    return {"spacer": to_serialize(_SPACER), "tile": to_serialize(tile)}


def tile_in(answer: dict[str, Any]) -> Any:
    if "missing" in answer:
        raise TileUnavailable(answer["missing"])
    if "failure" in answer:
        raise pickle.loads(answer["failure"])
    return answer.get("tile")
