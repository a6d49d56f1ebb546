"""Observations of real processes."""

from pathlib import Path

import psutil


def peak_resident_mib(pid: int | str = "self") -> int:
    """The most memory that a process has had so far. Linux only."""
    status = Path(f"/proc/{pid}/status").read_text(encoding="utf-8")
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def processes_left(scratch: Path, seconds: float) -> int:
    """Of those that were started with this folder as TMPDIR, how many outlast that time."""
    ours = [each for each in psutil.process_iter() if _tmpdir_of(each) == str(scratch)]
    _, slow = psutil.wait_procs(ours, seconds)
    return sum(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in slow)


def _tmpdir_of(process: psutil.Process) -> str | None:
    try:
        return process.environ().get("TMPDIR")
    except psutil.Error:
        return None
