"""The time that tasks of known sizes take on one machine."""

import numpy as np

from cumulon.plans.physical.input_access import spooling_seconds_per_byte, stream_bytes
from cumulon.plans.resources import Machine
from cumulon.plans.time_model.kernel_work import Kind, unit_seconds
from cumulon.plans.time_model.task_sizes import TaskSizes
from cumulon.tiles.caching import cached_property
from cumulon.tiles.formats.reading.file_layout import ReadCost, Sizes
from cumulon.tiles.formats.reading.read_ahead import MAX_THREADS
from cumulon.tiles.grid import Floats

MESSAGE_RATIO = 0.3
"""The time to send a small tile to another node, over that to start and finish a task."""


class TaskModel:
    """The largest task of each candidate split. Arrays run over the candidates."""

    def __init__(self, sizes: TaskSizes, machine: Machine) -> None:
        self.sizes, self._machine = sizes, machine
        if machine.kernel_costs:
            costs = unit_seconds(machine, machine.kernel_costs)
            blas_seconds = costs[Kind.FLOPS] * sizes.kernel_work[Kind.FLOPS]
            seconds = np.maximum(costs @ sizes.kernel_work, 0)
        else:
            blas_seconds = sizes.flops * (machine.slots / machine.flops_per_second)
            seconds = blas_seconds + sizes.passes * (machine.slots / machine.elements_per_second)
            seconds += sizes.sparse_flops * (machine.slots / machine.sparse_rate)
        if max(cores := [case.form.useful_cores for case in sizes.cases]) > 1:
            seconds /= np.minimum(sizes.by_candidate(cores), machine.slots)
        seconds += sizes.block_bytes * (machine.slots / machine.store_bytes_per_second)
        seconds += sizes.written_tiles * machine.tile_seconds + machine.task_seconds
        self.own_seconds: Floats = seconds
        """Without its reads."""
        self.straggling_seconds: Floats = blas_seconds * sizes.excess_share

    def task_seconds(self, nodes: int, mirrored_share: float = 0, stores: int = 1) -> Floats:
        """With reads spread evenly over the nodes, unless they are local or streamed.
        `mirrored_share` of the tasks copy their results to a second node. The nodes form so many
        `stores`, each with its own copy of the inputs."""
        machine, sizes = self._machine, self.sizes
        per_remote_byte = machine.slots * (1 - 1 / nodes) / machine.network_bytes_per_second
        link_seconds = sizes.remote_bytes * per_remote_byte
        if stores > 1:
            input_bytes = np.maximum(sizes.remote_bytes - sizes.made_bytes, 0)
            link_seconds -= input_bytes * (per_remote_byte * (stores - 1) / (nodes - 1))
        seconds: Floats = self._one_node_seconds + link_seconds
        if mirrored_share and machine.mirror_bytes_per_second:
            # A task waits until its copies are confirmed. Later ones then find more tiles at hand.
            copying = sizes.block_bytes / machine.mirror_bytes_per_second
            saved = sizes.made_bytes / (nodes * machine.network_bytes_per_second)
            messages = (1 + MESSAGE_RATIO * sizes.written_tiles) * machine.task_seconds
            seconds += mirrored_share * (machine.slots * (copying - saved) + messages)
        if sizes.streams:
            # A stream runs ahead of the work, and shares the network.
            at = sizes.streams.candidates
            seconds[at] = np.maximum(seconds[at], link_seconds[at] + self._fetching_seconds)
        return seconds

    def streaming_seconds(self, cost: ReadCost) -> Floats:
        """What a task's reads of files would keep its link busy for, with each request counted
        as the bytes that it costs as much as."""
        machine = self._machine
        seconds: Floats = machine.slots * cost.weight / machine.bucket_speed.node_bytes_per_second
        return seconds

    @cached_property
    def _one_node_seconds(self) -> Floats:
        machine, sizes = self._machine, self.sizes
        seconds: Floats = self.own_seconds + sizes.read_tiles * machine.tile_seconds
        seconds += sizes.read_bytes * (machine.slots / machine.store_bytes_per_second)
        if sizes.streams:
            # The work starts once a stream's first range is there.
            (at, cost), spools = sizes.streams, sizes.spools(machine)
            first_seconds = machine.bucket_speed.request_seconds(cost.bytes_read / cost.requests)
            seconds[at] += np.minimum(cost.requests, 1) * first_seconds
            spooling = spools.read_bytes * spooling_seconds_per_byte(spools.waiting_bytes, machine)
            seconds += machine.slots * np.bincount(spools.candidates, spooling, len(seconds))
        return seconds

    @cached_property
    def _fetching_seconds(self) -> Floats:
        """Limited by the task's share of the node's bandwidth, or else by its connections."""
        assert self.sizes.streams
        bucket, cost = self._machine.bucket_speed, self.sizes.streams.cost
        each_bytes = cost.bytes_read / cost.requests
        ahead_bytes = Sizes.within(stream_bytes(self._machine)).ahead_bytes
        at_once = np.floor(ahead_bytes / np.maximum(each_bytes, 1)).clip(1, MAX_THREADS)
        turns = np.ceil(cost.requests / at_once) * np.minimum(cost.requests, 1)
        in_turn = turns * bucket.request_seconds(each_bytes)
        shared = self._machine.slots * cost.bytes_read / bucket.node_bytes_per_second
        seconds: Floats = np.maximum(shared, in_turn)
        return seconds


def read_seconds_per_byte(machine: Machine, nodes: int) -> float:
    return 1 / machine.store_bytes_per_second + (1 - 1 / nodes) / machine.network_bytes_per_second
