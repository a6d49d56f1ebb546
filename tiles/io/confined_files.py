"""The local disk as a confined job may read it. It travels to the nodes inside its sources."""

from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from cumulon.tiles.io.confinement import Confinement


class ConfinedFileSystem(LocalFileSystem):  # type: ignore[misc]
    cachable = False

    def __init__(self, confinement: Confinement) -> None:
        super().__init__()
        self.confinement = confinement

    def ls(self, path: str, detail: bool = False, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        with self.confinement.pinned(Path(path)) as handle:
            found = super().ls(str(handle), detail=True)
        found = [info | {"name": path + info["name"].removeprefix(str(handle))} for info in found]
        return found if detail else [info["name"] for info in found]

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        with self.confinement.pinned(Path(self._strip_protocol(path))) as handle:
            return super()._open(str(handle), mode, **options)
