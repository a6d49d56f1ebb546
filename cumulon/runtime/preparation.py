"""Chooses a run's layout, and refuses what cannot run, before any work."""

import threading
from dataclasses import replace

from cachetools import LRUCache

from cumulon.plans.lowering.template import StoredMatrix, Template
from cumulon.plans.physical.input_access import streamable_inputs
from cumulon.plans.physical.layout import Layout, Split
from cumulon.plans.physical.output_access import streamed_output
from cumulon.plans.physical.store_policy import DEFAULT_POLICY, StorePolicy
from cumulon.plans.physical.tilings import candidate_tilings, for_any_job
from cumulon.plans.plan import Plan
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.plans.time_model.memory import working_bytes
from cumulon.plans.time_model.splitter import Splitter, TimedLayout
from cumulon.plans.time_model.storage import live_bytes, require_room
from cumulon.runtime.autoscale.replay import Replay
from cumulon.runtime.cluster import checked_size
from cumulon.runtime.options import RunOptions
from cumulon.runtime.persisted import Persisted
from cumulon.runtime.scheduler.input_placement import Room
from cumulon.tiles.errors import BadValueError, TooLargeError, real_number
from cumulon.tiles.grid import Cuts, Tiling
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.sources import ArraySource

LAYOUTS: LRUCache[object, tuple[Tiling, tuple[Split, ...]]] = LRUCache(64)
"""The fastest of recent programs, for when one is run again on other data of the same form."""
_LOCK = threading.Lock()


def find_plan(plan: Plan | PathLike | None) -> Plan | None:
    return plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)


def cluster_size(primary: int | None, transient: int | None, plan: Plan | None) -> ClusterSize:
    """The counts given; otherwise the plan's, or one node."""
    if primary is None:
        primary = plan.primary if plan else 1
    if transient is None:
        transient = plan.transient if plan else int(primary == 0)
    return checked_size(primary, transient)


def store_policy(options: RunOptions, size: ClusterSize) -> StorePolicy:
    """What is given; otherwise the plan's. With no primary node, the store is the bucket."""
    policy = options.plan.policy if options.plan else DEFAULT_POLICY
    store = options.store or (policy.store if size.primary else "bucket")
    policy = policy if store == policy.store else StorePolicy(store=store)
    if not (size.primary or policy.uses_bucket):
        raise BadValueError("--store nodes keeps tiles on primary nodes, so it needs at least one")
    if options.io_policy is not None:
        policy = replace(policy, io=options.io_policy)
    if options.storage_primaries is not None:
        policy = replace(policy, storage_primaries=bool(options.storage_primaries))
    return policy


def streams_inputs(policy: StorePolicy, plan: Plan | None) -> bool:
    """A plan for the primary store is priced with every input on the primary nodes."""
    return policy.uses_bucket or plan is None or plan.policy.uses_bucket or not plan.node_pools


def output_to_stream(
    layout: Layout, options: RunOptions, size: ClusterSize, machine: Machine
) -> int | None:
    """The matrix that is written while it is computed, if it is saved to a file at all. A plan for
    the primary store is priced with its outputs on the primary nodes."""
    if options.plan and not store_policy(options, size).uses_bucket:
        return None
    return streamed_output(layout, size.nodes * machine.store_memory_bytes)


def checked_room(
    layout: Layout, options: RunOptions, size: ClusterSize, machine: Machine, store_bytes: float
) -> Room:
    """Refuses a run whose tiles do not fit. `store_bytes` is what the primary nodes can hold, or
    with a bucket all nodes, if tasks take all the memory that they may."""
    policy = store_policy(options, size)
    streamed = streamable_inputs(layout.template) if streams_inputs(policy, options.plan) else set()
    output = output_to_stream(layout, options, size, machine)
    # Without a bucket, transient nodes may make it faster than the primary nodes write it.
    if output is not None and options.save.out is not None and policy.uses_bucket:
        streamed.add(output)
    nodes, copies = (size.nodes, 1) if policy.uses_bucket else (size.primary, min(size.primary, 2))
    memory_bytes = machine.tile_memory_bytes(working_bytes(layout, machine))
    store_bytes += nodes * (memory_bytes - machine.store_memory_bytes)
    require_room(layout, store_bytes, copies, streamed=streamed)
    return Room(store_bytes / nodes, live_bytes(layout, copies, False, streamed))


def check_drill(hit_at: float | None, transient_nodes: int, replay: Replay | None = None) -> None:
    if replay and hit_at is not None:
        raise BadValueError("give hit_at or a replay, not both")
    if replay and not transient_nodes:
        raise BadValueError(
            "a replay needs transient nodes; if the plan has none, give --transient"
        )
    if hit_at is not None:
        real_number("hit_at (a share of the run)", hit_at, 0, 1)
        if not transient_nodes:
            raise BadValueError(
                "hit_at needs a living transient node to kill, and this run has none. Ask for "
                "some with --transient 2, or in Python with cm.LocalCluster(transient=2)"
            )


def require_data(template: Template) -> None:
    for leaf, matrix in zip(template.inputs, template.matrices, strict=False):
        if leaf.source is None:
            raise BadValueError(
                f"{matrix.origin}: {matrix.name} is a placeholder, which has no data: the program "
                "can be explained and planned, but not run. Use cm.load or cm.asarray"
            )


def choose_layout(
    template: Template,
    machine: Machine,
    size: ClusterSize,
    plan: Plan | None,
    tile: int | None,
    policy: StorePolicy = DEFAULT_POLICY,
) -> TimedLayout:
    """The plan's layout, regrouped if the cluster is another; without one, the fastest. That
    may be a layout of other jobs, if the nodes are too small for those of `template`."""
    splitter = Splitter(template, machine, plan is None and tile is None, policy=policy)
    planned = plan.layout(template) if plan else None
    if plan is None or planned is None or tile is not None:
        try:
            return _fastest(splitter, size, tile)
        except TooLargeError:
            if plan or not template.for_small_nodes:
                raise
        return choose_layout(template.for_small_nodes(), machine, size, None, tile, policy)
    timed = splitter.measure(planned, size)
    if (size, policy) != ((plan.primary, plan.transient), plan.policy) or not splitter.fits(timed):
        timed = splitter.regroup(planned, size)
    splitter.require_fit(timed, to_run=True)
    return timed


def _fastest(splitter: Splitter, size: ClusterSize, tile: int | None) -> TimedLayout:
    template, machine = splitter.template, splitter.machine
    tilings = candidate_tilings(template, splitter.slots(size), tile)
    if not template.jobs:
        tilings = [for_any_job(template, tilings, size.nodes * machine.slots)]
    tilings = _as_persisted(template, tilings, tile)
    # How a file is stored also counts, and is not in the key.
    is_in_memory = all(isinstance(leaf.source, ArraySource | Persisted) for leaf in template.inputs)
    if not (template.cache_key and is_in_memory):
        return splitter.fastest(tilings, size)
    key = template.cache_key, machine, size, splitter.policy, tile, *tilings
    with _LOCK:
        kept = LAYOUTS.get(key)
    if kept:
        return splitter.measure(Layout(template, *kept), size)
    timed = splitter.fastest(tilings, size)
    with _LOCK:
        LAYOUTS[key] = timed.layout.tiling, timed.layout.splits
    return timed


def _as_persisted(template: Template, tilings: list[Tiling], tile: int | None) -> list[Tiling]:
    """Unless a tile is forced, keep the cuts of persisted inputs, which are then not copied. Where
    two differ, the cuts hold of the one that would take longer to cut again."""
    kept: dict[int, Cuts] = {}
    inputs = zip(template.inputs, template.matrices, strict=False)
    for leaf, _ in sorted(inputs, key=lambda pair: _cutting_cost(pair[1])):
        if tile is None and isinstance(leaf.source, Persisted):
            kept |= {cuts[-1]: cuts for cuts in leaf.source.grid}
    return [Tiling(tiling.cuts | kept) for tiling in tilings]


def _cutting_cost(matrix: StoredMatrix) -> int:
    """Sparse entries are sorted, where dense ones are only copied."""
    return matrix.nbytes * (1 if matrix.density is None else 4)
