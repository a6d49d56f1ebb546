"""Profiles that workers must be able to import."""

import cumulon as cm


class MachineWithoutTileMemory(cm.Machine):
    def tile_memory_bytes(self, working_bytes: float | None) -> float:
        return 0
