from dataclasses import dataclass, replace

import numpy as np

import cumulon as cm
from cumulon.optimizer.billing import find_billing
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.optimizer.markets import MarketSource, market_terms
from cumulon.optimizer.model.timing import build_workload
from cumulon.optimizer.model.workload import Operand, Workload
from cumulon.optimizer.simulation.curves import CurveEvaluator
from cumulon.optimizer.simulation.traces import Traces, draw_paths, time_edges
from cumulon.optimizer.usage import PriceList
from cumulon.plans.resources import BucketSpeed, ClusterSize
from cumulon.plans.time_model.splitter import Splitter

FREE = 1e30
NODE_EXTRAS = 50 * 0.08 / 730 + 0.005
"""The dollars an hour for a node's usual disk and its address."""
COMPUTE_ONLY = replace(
    C1_MEDIUM,
    flops_per_second=1e9,
    elements_per_second=FREE,
    store_bytes_per_second=FREE,
    network_bytes_per_second=FREE,
    egress_bytes_per_second=FREE,
    ingress_bytes_per_second=FREE,
    task_seconds=1 / FREE,
    tile_seconds=1 / FREE,
    bucket=BucketSpeed(FREE, FREE, 0),
)


def find_market(market, series=None, **terms):
    return MarketSource(market, series, market_terms(**terms)).fit()


def bucket_cost(advice):
    return advice.bill["requests"] + advice.bill["storage"]


def square_chain(jobs, size):
    B, A = cm.placeholder((size, size)), cm.placeholder((size, size))
    for _ in range(jobs):
        B = B @ A
    return cm.Program(B=B, rewrite=False)


@dataclass
class FlatMarket:
    """One price, until a spike that no bid survives comes after an exponential time."""

    start_price: float
    hits_per_hour: float = 1e-12
    description: str = "Flat."
    follows_paper: bool = True

    def sample(self, edges_hours, count, rng):
        spiked = rng.exponential(1 / self.hits_per_hour, count) < edges_hours[1:, None]
        prices = np.where(spiked, 99.0, self.start_price)
        return cm.PricePaths(edges_hours, prices, prices)


def gnmf(iterations=2):
    V, W, H = (cm.placeholder(s) for s in ((200_000, 90_000), (200_000, 2000), (2000, 90_000)))
    for _ in range(iterations):
        H = H * (W.T @ V) / (W.T @ W @ H)
        W = W * (V @ H.T) / (W @ H @ H.T)
    return cm.Program(W=W, H=H)


def plan_small(market, **options):
    usual = {"machine": "c1.medium", "primary": 3, "max_transient": 12, "simulations": 2000}
    usual |= {"one_bid": True}
    return cm.optimize(square_chain(4, 20_000), market=market, **usual | options)


def unit_chain(jobs, size, read_factor, layout=None):
    """Each job takes an hour, alone or not, so hours left are jobs' worth of work left."""
    missed = size.transient / size.nodes
    return Workload(
        size=size,
        machines=(C1_MEDIUM, C1_MEDIUM),
        layout=layout,
        task_bytes=[],
        primary_shares=np.full(jobs, 1 - missed),
        redo_hours=np.ones(jobs),
        horizons=np.full(jobs, jobs - 1),
        turns=np.ones(jobs, int),
        feeding_hours=np.zeros(jobs),
        full_hours=np.ones(jobs),
        alone_hours=np.ones(jobs),
        copy_hours=np.ones(jobs),
        sync_start_hours=0.0,
        is_output=np.arange(jobs) == jobs - 1,
        operands=[[]]
        + [[Operand(job, read_factor, missed, missed**read_factor)] for job in range(jobs - 1)],
        job_numbers=np.arange(1, jobs + 1),
        always_synced=np.zeros(jobs, bool),
        sync_repeats=np.ones(jobs),
    )


def workload_of(program, primary, transient, machine=C1_MEDIUM, **options):
    splitter = Splitter(program.template, machine, **options)
    return build_workload(splitter, ClusterSize(primary, transient))


def evaluator_for(workload, bids, budget, market="ec2-2014", billing="fractional", count=1500):
    """With the paths that it prices."""
    billing = find_billing(billing)
    edges, rng = time_edges([workload], billing), np.random.default_rng(0)
    paths = draw_paths(find_market(market), edges, count, rng, workload.delay_hours)
    return CurveEvaluator(workload, Traces(paths, PriceList(billing), bids), budget), paths
