"""Moves the driver to the head node, so that the user's computer can disconnect.

Run as a module, this file is that driver. Its task arrives over Dask's TLS and then a pipe, and is
never written to a file.
"""

import asyncio
import io
import os
import pickle
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any

import cumulon
from cumulon.api import run
from cumulon.api.delivery import file_names
from cumulon.api.kept_work import tracking_kept_work
from cumulon.api.report_file import ReportRequest, save_page
from cumulon.api.result import save_report
from cumulon.api.stop_report import stop_page
from cumulon.cloud.aws.fleet import Fleet
from cumulon.cloud.aws.fleet_cluster import FleetCluster
from cumulon.cloud.run_log import RunLog
from cumulon.language.program import Program
from cumulon.plans.ir.expression import all_expressions
from cumulon.reports.text.progress import progress_to
from cumulon.reports.text.run_summaries import bill_summary, run_summary
from cumulon.reports.text.terminal import as_text
from cumulon.runtime.outputs import Output
from cumulon.tiles.errors import CumulonError, RunError, TooLargeError
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.formats.graph_parts.sources import OrderedGraph
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.formats.writing import SINKS
from cumulon.tiles.ids import ArrowIds, FileIds
from cumulon.tiles.io.locations import locate, without_credentials
from cumulon.tiles.sources import ArraySource, as_matrix
from cumulon.tiles.sparse import stored_bytes
from cumulon.tiles.units import format_bytes, format_dollars

MAX_PACKED_BYTES = 2**30
PACKED_COPIES, OUTPUT_COPIES = 6, 3
"""How often the head holds what was packed as it passes the scheduler, and an output that the
driver assembles as it is written."""
PROGRESS_SECONDS = 30.0
STOP_REPORT_SECONDS = 15.0
"""The longest that the head outlives a failed run to write its report."""
_ATTACHED = "attached"


class _Packer(pickle.Pickler):
    """The head node cannot see this computer's files, so their contents are sent along."""

    file_bytes = 0
    max_bytes: int

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FileIds) and value.file.is_local:
            return ArrowIds, (value.read(), value.name)
        if not (isinstance(value, WatchedSource | EntrySource) and value.files[0].is_local):
            return NotImplemented
        rows, columns = shape = as_matrix(value.shape)
        self.file_bytes += stored_bytes(shape, value.dtype, value.density)
        _check_size(self.file_bytes, self.max_bytes)
        if isinstance(value, EntrySource):
            return ArraySource, (value.in_memory().array, value.identity())
        array = value.read((slice(0, rows), slice(0, columns))).reshape(value.shape)
        return ArraySource, (array, value.identity())


def pack(program: Program, max_bytes: int = MAX_PACKED_BYTES) -> bytes:
    packed = io.BytesIO()
    # With operands first, a deep graph needs no deep recursion.
    expressions = all_expressions([matrix.node for matrix in program.outputs.values()])
    packer = _Packer(packed, pickle.HIGHEST_PROTOCOL)
    packer.max_bytes = max_bytes
    packer.dump((expressions, program.rewrite, program.given_outputs))
    _check_size(packed.tell(), max_bytes)
    return packed.getvalue()


def unpack(packed: bytes) -> Program:
    _, rewrite, outputs = pickle.loads(packed)
    return Program(rewrite=rewrite, **outputs)


def driver_bytes(program: Program, packed: bytes, format: str | None) -> float:
    """The memory that the head needs for the program's data."""
    template = program.template
    wanted = {name: Output.of(m.node, m.shape) for name, m in program.outputs.items()}
    assembled = [
        template.matrices[template.outputs[name]].nbytes
        for name, file in file_names(wanted, format).items()
        if SINKS[file.rpartition(".")[2]].on_driver
    ]
    return PACKED_COPIES * len(packed) + OUTPUT_COPIES * sum(assembled)


def detach(
    cluster: FleetCluster, packed: bytes, options: dict[str, Any], report: ReportRequest | None
) -> None:
    """Returns once the other driver holds the cluster. `options` are `run`'s."""
    task = pickle.dumps((pickle.dumps(cluster.fleet), packed, options, report))
    if (answer := cluster.connection.client.run_on_scheduler(_start_driver, task)) != _ATTACHED:
        raise RunError(
            f"the driver on the head node did not start ({answer or 'it ended'}). Its "
            "instance_profile must allow EC2 and the output's bucket"
        )
    cluster.hand_over()


def _check_size(nbytes: int, max_bytes: int) -> None:
    if nbytes > max_bytes:
        raise TooLargeError(
            f"a detached run takes at most {format_bytes(max_bytes)} of inputs from this "
            "computer. Put them in S3 as .npy, Parquet or Zarr, and load them from there"
        )


async def _start_driver(task: bytes) -> str:
    """Runs in the scheduler's process, which has cumulon as an uploaded archive."""
    driver = subprocess.Popen(
        [sys.executable, "-P", "-m", __spec__.name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(Path(cumulon.__path__[0]).parent)},
    )

    def send_task() -> str:
        assert driver.stdin and driver.stdout
        with driver.stdin, driver.stdout:
            driver.stdin.write(task)
            driver.stdin.flush()
            return driver.stdout.readline().decode().strip()

    return await asyncio.to_thread(send_task)


def open_log(program: Program, options: dict[str, Any], name: str) -> RunLog:
    sources = (leaf.source for leaf in program.template.inputs)
    locations = [
        s.files[0] for s in sources if isinstance(s, WatchedSource | EntrySource | OrderedGraph)
    ]
    if options["workdir"]:
        locations.append(locate(options["workdir"], None))
    return RunLog(f"{options['out'].rstrip('/')}/{name}", locations)


def main() -> None:
    pickled_fleet, packed, options, report = pickle.load(sys.stdin.buffer)
    try:
        fleet: Fleet = pickle.loads(pickled_fleet)
        program = unpack(packed)
        log = open_log(program, options, fleet.log_name)
        fleet.refresh()
        log.start(f"Run {fleet.run} began in {fleet.placement.zone}.")
        cluster = FleetCluster(fleet, for_one_run=True)
    except Exception as error:
        print(" ".join(str(error).split()), flush=True)
        return
    print(_ATTACHED, flush=True)
    warnings.showwarning = lambda message, *_: log.add(f"Warning: {message}")
    # The log comes first, since closing the cluster ends this machine.
    with cluster:
        _run_and_log(program, cluster, options, log, report)


def _run_and_log(
    program: Program,
    cluster: FleetCluster,
    options: dict[str, Any],
    log: RunLog,
    report: ReportRequest | None,
) -> None:
    logged_at = time.monotonic()

    def log_progress(done: float) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at > PROGRESS_SECONDS:
            logged_at, cost = time.monotonic(), format_dollars(cluster.bill()["cost"])
            log.add(f"{done:.0%} done, on {len(cluster.nodes)} nodes; {cost} so far.")

    try:
        with progress_to(log_progress), tracking_kept_work() as kept:
            result = run.run(program, cluster, **options)
    except Exception as error:
        cause = error if isinstance(error, CumulonError) else repr(error)
        kept.bill = cluster.bill()
        promise = f"The report goes to {without_credentials(report.path)}.\n" if report else ""
        log.finish(f"{as_text(bill_summary(kept.bill))}\n{promise}Error: {cause}")
        if report:
            with suppress(CumulonError):
                cluster.fleet.end_instances(spared=cluster.fleet.head)
            page = partial(stop_page, kept, error, report, options)
            saving = Thread(target=save_page, args=(page, report.path, False), daemon=True)
            saving.start()
            saving.join(STOP_REPORT_SECONDS)
        return
    saved = [f"{output}: {url}" for output, url in result.stats["outputs"].items()]
    if report:
        # This machine's own disk ends with it.
        saved.append(save_report(result, report.path, report.name, has_fallback=False))
    log.finish("\n".join([as_text(run_summary(result.stats)), *saved]))


if __name__ == "__main__":
    main()
