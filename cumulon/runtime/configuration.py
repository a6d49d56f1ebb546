"""Works out the coordinator's settings from a run's options, plan and cluster."""

import math
from dataclasses import replace

from cumulon.plans.physical.input_access import stream_bytes
from cumulon.plans.physical.layout import Layout
from cumulon.plans.plan import Plan
from cumulon.plans.resources import Machine
from cumulon.plans.time_model.memory import working_bytes
from cumulon.plans.time_model.storage import streamed_for
from cumulon.runtime.cluster import Cluster, Mixed, OnOneComputer, Rented, Resizable
from cumulon.runtime.options import RunOptions
from cumulon.runtime.preparation import output_to_stream, store_policy, streams_inputs
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.input_placement import InputPlacement, Room

ATTACHED_WAIT_SECONDS = 3600.0
"""How long a run with a bucket waits for whoever starts its cluster's nodes."""


def coordinator_config(
    layout: Layout, cluster: Cluster, options: RunOptions, room: Room, profile: Machine
) -> CoordinatorConfig:
    """All but the places that the run writes to."""
    plan, size, machine = options.plan, cluster.size, cluster.machine
    policy = store_policy(options, size)
    inputs = _input_placement(layout, room, plan) if streams_inputs(policy, plan) else None
    keepers = size.nodes if policy.uses_bucket else size.primary
    spare_bytes = room.spare_bytes(keepers) - (inputs.loaded_bytes(keepers) if inputs else 0)
    # The fewer nodes are left, the more is streamed.
    may_stream = bool(inputs and inputs.streamed(1))
    config = CoordinatorConfig(
        syncs=plan.sync_periods if plan else {},
        as_priced=plan is not None,
        policy=policy,
        store_bytes_per_second=profile.ingress_bytes_per_second,
        takes_checkpoints=True,
        inputs=inputs,
        room=room,
        streamed_output=output_to_stream(layout, options, size, machine),
        is_sparse=layout.template.has_sparse,
        full_slots=size.nodes * machine.slots,
        shared_cores=cluster.shared_cores if isinstance(cluster, OnOneComputer) else 0,
        # Caches and second copies take the other half.
        recovery_bytes=spare_bytes / 2,
        task_bytes=machine.task_memory_bytes,
        read_ahead_bytes=stream_bytes(machine),
        working_bytes=working_bytes(layout, machine, may_stream=may_stream),
        # In a replay, a job of a second stands for one of minutes.
        timing=replace(options.timing, batch_seconds=0) if options.replay else options.timing,
    )
    if isinstance(cluster, Mixed):
        config = replace(config, machine_of=cluster.machine_of)
    if not policy.uses_bucket:
        return config
    return replace(
        config,
        as_priced=False,
        store_bytes_per_second=profile.bucket_speed.node_bytes_per_second,
        # A plan that was priced for a bucket has chosen what to write there.
        takes_checkpoints=not (plan and plan.node_pools and plan.policy.uses_bucket),
        timing=replace(config.timing, join_seconds=_wait_seconds(cluster, options)),
    )


def _input_placement(layout: Layout, room: Room, plan: Plan | None) -> InputPlacement:
    if plan and plan.profiles and plan.policy.uses_bucket:
        return InputPlacement(
            layout, room, streamed_for(layout, plan.profiles[-1], plan.size.nodes)
        )
    return InputPlacement(layout, room)


def _wait_seconds(cluster: Cluster, options: RunOptions) -> float:
    """For new nodes. With a bucket, losing every node is ordinary."""
    if options.replay or isinstance(cluster, Rented):
        return math.inf
    is_local = isinstance(cluster, Resizable)
    return options.timing.join_seconds if is_local else ATTACHED_WAIT_SECONDS
