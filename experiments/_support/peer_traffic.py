"""Counts the bytes of tiles that a local cluster's nodes get from each other."""

import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import cloudpickle

import cumulon as cm
from cumulon.runtime.backends.dask.transport.peers import DaskPeers
from cumulon.runtime.worker.mail.bundles import Bundle
from cumulon.runtime.worker.mail.inbox import Inbox
from cumulon.tiles.sparse import tile_bytes

# Workers cannot import this module.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


@contextmanager
def counting_peer_bytes(cluster: cm.LocalCluster) -> Iterator[list[int]]:
    """The list gets the total at the end. It has fetched tiles, and those sent within batches."""
    total: list[int] = []
    cluster.connection.client.run(_start)
    yield total
    total.append(sum(cluster.connection.client.run(_stop).values()))


def _start(dask_worker: Any) -> None:
    sizes = dask_worker.tile_sizes = list[int]()
    fetch, receive = DaskPeers.fetch, Inbox.receive

    def counted_fetch(*arguments: Any) -> Future[Any]:
        fetching = fetch(*arguments)
        fetching.add_done_callback(lambda done: sizes.append(tile_bytes(done.result())))
        return fetching

    def counted_receive(inbox: Inbox, batch: int, mail: Any) -> None:
        assert not isinstance(mail, Bundle), "only over 24 nodes relay tiles"
        sizes.extend(tile_bytes(tile) for _, tile in mail)
        receive(inbox, batch, mail)

    patch.object(DaskPeers, "fetch", counted_fetch).start()
    patch.object(Inbox, "receive", counted_receive).start()


def _stop(dask_worker: Any) -> int:
    patch.stopall()
    return sum(dask_worker.tile_sizes)
