"""Plans programs with a measured profile, runs the plans, and compares the times."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cumulon as cm
from cumulon.plans.resources import BucketSpeed
from cumulon.plans.time_model.traffic import OUTPUT_REQUESTS, RUN_REQUESTS
from experiments._support.input_files import InputFiles

MakeProgram = Callable[[InputFiles], cm.Program]


class Forecast(NamedTuple):
    program: str
    predicted_seconds: float
    range_seconds: tuple[float, float]
    seconds: float
    stats: dict[str, Any]


def advise(program: cm.Program, machine: cm.Machine, nodes: int) -> cm.Advice:
    """Spot nodes cost as much as the others here, so no plan takes any."""
    market = {"spot_price": machine.on_demand_price, "interruptions_per_hour": 0, "boot_time": "0s"}
    search = {"primary": nodes, "max_transient": 1, "simulations": 2000}
    advice = cm.optimize(program, machine=machine, market="aws", **market, **search)
    if advice.plan.size != (nodes, 0):
        raise RuntimeError(f"a plan is for {advice.plan.size}")
    return advice


def timed_run(
    program: cm.Program, cluster: cm.LocalCluster, out: Path, plan: cm.Plan
) -> tuple[float, dict[str, Any]]:
    started = time.perf_counter()
    stats = cm.run(program, cluster, plan=plan, out=out, overwrite=True).stats
    return time.perf_counter() - started, stats


def disk_as_bucket(
    cluster: cm.LocalCluster, machine: cm.Machine, files: InputFiles, out: Path
) -> BucketSpeed:
    """A plan prices its files at a bucket's speed, and these are on the local disk. So the speed
    and the latency are fitted to the time that two runs spend outside their jobs."""

    def seconds_outside_jobs(program: cm.Program) -> float:
        plan = advise(program, machine, cluster.size.nodes).plan
        runs = [timed_run(program, cluster, out, plan) for _ in range(5)]
        return statistics.median(
            seconds - sum(job["seconds"] for job in stats["job_times"]) for seconds, stats in runs
        )

    fixed_seconds = seconds_outside_jobs(cm.Program(Y=files.dense(8, 8) + 1))
    square, tall = files.dense(files.rows(5500), 5500), files.dense(files.rows(90_000), 400)
    result = tall @ files.dense(400, 20) * cm.exp(square).max()
    seconds = seconds_outside_jobs(cm.Program(Y=result))
    nbytes = 8 * (square.size + tall.size + result.size) / cluster.size.nodes
    rate = nbytes / max(seconds - fixed_seconds, seconds / 10)
    return BucketSpeed(rate, rate, fixed_seconds / (RUN_REQUESTS + OUTPUT_REQUESTS))


def forecast_and_run(
    programs: Sequence[MakeProgram],
    files: InputFiles,
    machine: cm.Machine,
    nodes: int,
    rounds: int,
    out: Path,
) -> list[Forecast]:
    made, forecasts = {make.__name__: make(files) for make in programs}, []
    with cm.LocalCluster(nodes, threads=machine.slots) as cluster:
        machine = replace(machine, bucket=disk_as_bucket(cluster, machine, files, out))
        advices = {name: advise(program, machine, nodes) for name, program in made.items()}
        for name, advice in rounds * list(advices.items()):
            seconds, stats = timed_run(made[name], cluster, out / name, advice.plan)
            low, high = (3600 * hours for hours in advice.hours_range)
            predicted = 3600 * advice.expected_hours
            forecasts.append(Forecast(name, predicted, (low, high), seconds, stats))
    return forecasts


def summary(forecasts: Sequence[Forecast]) -> dict[str, Any]:
    ratios = np.array([each.predicted_seconds / each.seconds for each in forecasts])
    programs: dict[str, dict[str, Any]] = {}
    for each in forecasts:
        row = {"predicted": round(each.predicted_seconds, 2), "actual": []}
        programs.setdefault(each.program, row)["actual"].append(round(each.seconds, 2))
    return {
        "runs": len(forecasts),
        "median_error": round(float(np.median(abs(ratios - 1))), 4),
        "largest_error": round(float(abs(ratios - 1).max()), 4),
        "median_signed_error": round(float(np.median(ratios - 1)), 4),
        "rms_log_error": round(float(np.sqrt(np.mean(np.log(ratios) ** 2))), 4),
        "runs_in_range": sum(low <= seconds <= high for _, _, (low, high), seconds, _ in forecasts),
        "seconds": programs,
    }
