"""The time and the requests that a bucket adds: as the durable store, and for a run's files."""

import math
from dataclasses import replace

import numpy as np

from cumulon.optimizer.model.job_figures import alone_size, operand_reads, parts_of, result_bytes_of
from cumulon.optimizer.model.timeline import make_timeline
from cumulon.optimizer.model.workload import Transfers, Workload
from cumulon.plans.physical.input_access import parsed_inputs, stream_bytes
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter, TimedLayout
from cumulon.plans.time_model.storage import live_bytes, tile_memory_for
from cumulon.plans.time_model.traffic import (
    MAX_UPLOADS_PER_NODE,
    NODE_REQUESTS,
    PACK_BYTES,
    driver_requests,
    input_traffic,
    output_traffic,
    pack_count,
)
from cumulon.tiles.formats.reading.file_layout import MAX_RANGE_BYTES, Sizes
from cumulon.tiles.formats.reading.read_ahead import MAX_THREADS
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import SECONDS_PER_HOUR

_NO_CACHE = StorePolicy("write-home")
"""Beside a bucket, primary nodes keep only what they write."""

PARSE_SECONDS_PER_ENTRY = 2e-7
"""For one core to parse a line of a sparse file and sort it into its tile."""


def with_bucket(workload: Workload, splitter: Splitter, timed: TimedLayout) -> Workload:
    """Uploads go on beside the next job. A sync holds the run up only to add up partial sums, and
    for the part of its upload that outlasts that job."""
    template, layout, size = splitter.template, workload.layout, workload.size
    timeline, runs = make_timeline(template), workload.sync_repeats
    result_bytes, parts = result_bytes_of(template), parts_of(layout)
    connections = min(splitter.transient_machine.slots + 1, MAX_UPLOADS_PER_NODE)
    upload_seconds = transfer_seconds(splitter, size, result_bytes, PACK_BYTES, connections)
    upload_hours = upload_seconds / SECONDS_PER_HOUR
    merge_seconds = parts * result_bytes * splitter.adding_seconds_per_byte(size)
    merge_hours = (parts > 1) * (splitter.machine.task_seconds + merge_seconds) / SECONDS_PER_HOUR
    next_job_hours = np.append((workload.full_hours / runs)[1:], np.inf)
    backlog_hours = np.maximum(upload_hours - next_job_hours, 0)
    copy_hours = merge_hours + backlog_hours

    jobs = [occurrence.job for occurrence in timeline.occurrences]
    packs = [pack_count(layout, j.output, min(size.nodes, layout.split(j).tasks)) for j in jobs]
    operand_bytes = [
        sum(template.matrices[matrix].nbytes for matrix in occurrence.operands)
        for occurrence in timeline.occurrences
    ]
    lost_bytes = (1 - workload.primary_shares) * (loaded_bytes(timed) + np.array(operand_bytes))
    return replace(
        workload,
        store="bucket",
        full_hours=workload.full_hours + runs * workload.forced_share * copy_hours,
        copy_hours=copy_hours,
        operands=operand_reads(layout, timeline, workload.primary_shares, _NO_CACHE)[0],
        upload_hours=upload_hours - backlog_hours,
        reload_hours=transfer_seconds(splitter, alone_size(size), lost_bytes) / SECONDS_PER_HOUR,
        transfers=Transfers(
            sync_puts=np.array(packs, float),
            sync_bytes=result_bytes,
            reload_gets=float(lost_bytes.mean()) / PACK_BYTES,
            most_stored_bytes=live_bytes(layout, streamed=range(len(template.inputs))),
        ),
    )


def with_files(workload: Workload, splitter: Splitter, timed: TimedLayout) -> Workload:
    """Loading counts as part of the first job, and saving as part of the last."""

    def file_hours(size: ClusterSize) -> Floats:
        movers = size if splitter.policy.uses_bucket else alone_size(size)
        seconds = np.zeros(len(workload.full_hours))
        seconds[0] += load_seconds(splitter, timed, movers)
        seconds[-1] += save_seconds(splitter, timed.layout, movers)
        return seconds / SECONDS_PER_HOUR

    machine, slots = splitter.transient_machine, splitter.slots(workload.size)
    inputs = input_traffic(timed.layout, timed.streamed, machine, slots)
    transfers = workload.transfers._replace(
        inputs=inputs,
        outputs=output_traffic(timed.layout, machine),
        other_requests=driver_requests(timed.layout) + NODE_REQUESTS * workload.size.nodes,
        leases=1 + splitter.policy.uses_bucket,
    )
    return replace(
        workload,
        full_hours=workload.full_hours + file_hours(workload.size),
        alone_hours=workload.alone_hours + file_hours(alone_size(workload.size)),
        transfers=transfers,
    )


def loaded_bytes(timed: TimedLayout) -> int:
    template = timed.layout.template
    loaded = set(range(len(template.inputs))) - timed.streamed
    return sum(template.matrices[matrix].nbytes for matrix in loaded)


def transfer_seconds(
    splitter: Splitter,
    size: ClusterSize,
    nbytes: Floats | float,
    request_bytes: float = MAX_RANGE_BYTES,
    connections: float = math.inf,
) -> Floats:
    """For the nodes together to read or write so much, each with at most so many `connections`."""
    machines = splitter.machine, splitter.transient_machine
    rate = np.dot(size, [machine.bucket_speed.node_bytes_per_second for machine in machines])
    node_bytes = np.asarray(nbytes) / size.nodes
    rounds = np.maximum(np.ceil(node_bytes / request_bytes / connections), node_bytes > 0)
    speed = machines[not size.primary].bucket_speed
    in_turn = rounds * speed.request_seconds(np.minimum(node_bytes, request_bytes))
    seconds: Floats = np.maximum(nbytes / rate, in_turn)
    return seconds


def load_seconds(splitter: Splitter, timed: TimedLayout, size: ClusterSize) -> float:
    """What does not fit in memory comes in no faster than the disks take it."""
    machine, nbytes = splitter.machine, loaded_bytes(timed)
    sizes = Sizes.within(stream_bytes(machine))
    connections = machine.slots * min(sizes.ahead_bytes // sizes.range_bytes, MAX_THREADS)
    seconds = transfer_seconds(splitter, size, nbytes, sizes.range_bytes, connections)
    node_bytes = nbytes / size.nodes
    memory_bytes = tile_memory_for(node_bytes, timed.layout, machine, timed.task_bytes)
    spilled_bytes = node_bytes - memory_bytes
    parsed = sum(source.entries for source in parsed_inputs(timed.layout.template))
    parse_seconds = parsed * PARSE_SECONDS_PER_ENTRY / (size.nodes * machine.slots)
    disk_seconds = spilled_bytes / (machine.disk_bytes_per_second or math.inf)
    return max(float(seconds), disk_seconds) + parse_seconds


def save_seconds(splitter: Splitter, layout: Layout, size: ClusterSize) -> float:
    """Each slot writes one region at a time."""
    machine = splitter.machine
    regions, _, nbytes, *_ = output_traffic(layout, machine)
    speed, waves = machine.bucket_speed, math.ceil(regions / (size.nodes * machine.slots))
    in_turn = waves * speed.request_seconds(nbytes / max(regions, 1))
    writing = max(in_turn, nbytes / (size.nodes * speed.node_bytes_per_second))
    return float(writing + driver_requests(layout) * speed.latency_seconds)
