"""A worker's event loop never touches the disk, and tiles in memory never leave it for a thread."""

import asyncio
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cumulon.runtime.backends.dask.plugins.messages import TenantConfig
from cumulon.runtime.backends.dask.plugins.worker_plugin import CumulonWorkerPlugin
from cumulon.runtime.worker.disk_threads import DiskThreads
from cumulon.tiles.store import tile_store
from cumulon.tiles.store.tile_store import TileMemory

TILE = np.arange(4.0).reshape(2, 2)
COPIED, FETCHED = [1, 0, 0, 0], [2, 0, 0, 0]


@pytest.fixture
def disk_calls(monkeypatch, tmp_path):
    """The name of each call that uses the disk, and whether it ran on the loop's thread."""
    calls = set()

    def watch(owner, name):
        real = getattr(owner, name)

        def watched(*arguments, **options):
            # Only the files of this test count.
            if any(isinstance(a, Path) and a.is_relative_to(tmp_path) for a in arguments):
                calls.add((name, threading.current_thread() is threading.main_thread()))
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    watch(tile_store, "read_tile")
    watch(tile_store, "write_tile")
    watch(Path, "unlink")
    return calls


def use_every_handler(memory):
    """Take a copy, cache a fetched tile, serve both whole and in strips, and end the run."""

    async def upstream_tile(**_):
        await asyncio.sleep(0.01)
        return {"tile": TILE}

    async def main():
        worker = SimpleNamespace(
            address="me",
            handlers={},
            stream_handlers={},
            metrics={},
            status=None,
            connection_args={},
            rpc=lambda _: SimpleNamespace(cumulon_tile=upstream_tile),
        )
        plugin = CumulonWorkerPlugin(TenantConfig(), "primary", memory)
        plugin.setup(worker)
        try:
            handlers = worker.handlers
            assert await handlers["cumulon_copy"]("run", COPIED, True, None, TILE) == {}
            for key, upstream in ((FETCHED, "peer"), (FETCHED, None), (COPIED, None)):
                whole = await handlers["cumulon_tile"]("run", key, upstream, False, False)
                strip = await handlers["cumulon_strip"]("run", key, 0, False)
                assert whole["tile"].data.tolist() == strip["rows"].data.tolist() == TILE.tolist()
            await handlers["cumulon_release"]("run", None)
            assert plugin.agent.runs == {}
        finally:
            await plugin.teardown(worker)

    asyncio.run(main())


def test_spilled_tiles_are_written_read_and_deleted_off_the_loop(disk_calls, tmp_path):
    use_every_handler(TileMemory(0, str(tmp_path)))
    assert disk_calls == {("write_tile", False), ("read_tile", False), ("unlink", False)}


def test_tiles_in_memory_need_no_thread(disk_calls, monkeypatch):
    monkeypatch.delattr(DiskThreads, "submit")
    use_every_handler(TileMemory())
    assert disk_calls == set()
