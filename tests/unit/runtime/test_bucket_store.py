"""Runs whose durable store is the work directory, on simulated nodes with real tiles."""

import numpy as np
import pytest

import cumulon as cm
from cumulon.plans.physical.layout import Block, Layout, Split
from cumulon.plans.physical.output_access import in_bands
from cumulon.plans.resources import ClusterSize
from cumulon.reports.text.progress import progress_to
from cumulon.runtime.autoscale.backlog import backlog_of
from cumulon.runtime.durable import pack
from cumulon.runtime.durable.workdir import workdir_beside
from cumulon.runtime.host import local_machine
from cumulon.runtime.protocol import Compute, Load, Restore, Sync, Write
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.runtime.scheduler.saving import uploads
from cumulon.tiles.formats import writing
from cumulon.tiles.grid import Tiling
from tests.support.helpers import same_bits
from tests.support.marks import slow
from tests.support.simulated import SimulatedCluster
from tests.support.simulator import Fault

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(48, 6)), RNG.normal(size=(6, 6)) / 3


class Watched(SimulatedCluster):
    """Notes each command's work, and calls `look` before it is sent."""

    def __init__(self, *size, look=lambda cluster, work: None, **options):
        super().__init__(*size, **options)
        self.sent, self._look = [], look

    def send(self, command):
        self._look(self, command.work)
        self.sent.append(command.work)
        super().send(command)

    def count(self, kind):
        return sum(isinstance(work, kind) for work in self.sent)


def chain(x, steps=12):
    """Each step is a job in four tasks, and is synced."""
    loop = cm.iterate(lambda y: cm.tanh(y @ W), cm.asarray(x) + 0.0, steps)
    program = cm.Program(Y=loop.state)
    template = program.template
    layout = Layout(
        template, Tiling.fixed(template.lengths, 6), (Split(4, 1, 1),) * len(template.jobs)
    )
    syncs = {template.jobs[-1].number: 1}
    return program, cm.Plan.of(layout, "test", ClusterSize(0, 2), None, syncs, store="bucket")


def expected_chain(steps=12):
    y = X
    for _ in range(steps):
        y = np.tanh(y @ W)
    return y


def after_passes(count):
    v = np.ones(6)
    for _ in range(count):
        v = X.T @ np.tanh(X @ v) / 50
    return v


def turnover(generation):
    """Both nodes go, and two others come."""
    old, new = (range(2 * n, 2 * n + 2) for n in (generation, generation + 1))
    return [Fault("kill", f"t{n}") for n in old] + [Fault("join", f"t{n}") for n in new]


def test_losing_every_node_three_times_costs_only_the_steps_since_a_sync():
    program, plan = chain(X)
    calm = cm.run(program, cluster := Watched(0, 2), plan=plan)
    np.testing.assert_allclose(calm["Y"], expected_chain())
    faults = {cluster.events * (n + 1) // 4: turnover(n) for n in range(3)}
    result = cm.run(program, cluster := Watched(0, 2, faults=faults), plan=plan)
    assert same_bits(result["Y"], calm["Y"])
    assert result.stats["hits"] == 3 and cluster.count(Restore) >= 3
    # A step has 8 tiles, and an upload may lag a step behind.
    assert result.stats["tiles_recomputed"] <= 3 * 2 * 8


def test_a_sync_packs_small_tiles_and_holds_up_no_job():
    program, plan = chain(X)
    cm.run(program, cluster := Watched(0, 2), plan=plan)
    syncs = [work for work in cluster.sent if isinstance(work, Sync)]
    assert sum(len(work.reads) for work in syncs) >= 2 * len(syncs) > 0
    kinds = [type(work) for work in cluster.sent if isinstance(work, Compute | Sync)]
    # A matrix's uploads are sent with the next job's first tasks, and not before them.
    first_sync = kinds.index(Sync)
    assert kinds[:first_sync].count(Compute) % 4 != 0


@pytest.mark.parametrize("place", ["{}", "memory://{}"])
def test_a_folders_bytes_are_counted_like_a_buckets(place, tmp_path, monkeypatch):
    (program, plan), sizes, encode = chain(X), [], pack.encode

    def encode_and_measure(*arguments):
        sizes.append(len((encoded := encode(*arguments))[1]))
        return encoded

    monkeypatch.setattr(pack, "encode", encode_and_measure)
    cluster = Watched(0, 2)
    stats = cm.run(program, cluster, plan=plan, workdir=place.format(tmp_path)).stats
    assert stats["bytes_to_store"] == pytest.approx(sum(sizes), rel=0.05)


def test_packs_that_are_read_and_outputs_on_a_disk_are_counted(tmp_path):
    program, plan = chain(X)
    hit = cm.run(program, Watched(0, 2, faults={40: turnover(0)}), plan=plan).stats
    assert hit["bytes_from_store"] > X.nbytes / 2
    saved = cm.run(cm.Program(Y=cm.asarray(X) * 2), out=tmp_path).stats
    assert saved["bytes_to_store"] == (tmp_path / "Y.npy").stat().st_size


def test_a_pack_holds_no_more_than_its_share(monkeypatch):
    monkeypatch.setattr(uploads, "PACK_BYTES", 2 * X[:6].nbytes)
    program, plan = chain(X)
    cm.run(program, cluster := Watched(0, 1), plan=plan)
    assert {len(work.reads) for work in cluster.sent if isinstance(work, Sync)} == {2}


def test_the_store_keeps_only_the_last_steps_and_nothing_at_the_end(tmp_path):
    program, plan = chain(X, 60)
    deleted = set()

    def instances_stored():
        return {int(path.name.split("-")[0]) for path in tmp_path.glob("*/*/tiles/*.arrow")}

    def look(cluster, work):
        if isinstance(work, Sync):
            deleted.update(set(range(3, next(iter(work.reads)).matrix)) - instances_stored())

    cm.run(program, Watched(0, 2, look=look), plan=plan, out=tmp_path / "out")
    assert len(deleted) > 30
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "Y.npy"]


@pytest.mark.usefixtures("long_jobs")
def test_a_notice_to_every_node_saves_their_tiles_to_the_store():
    program, plan = chain(X)
    plan = cm.Plan.of(plan.layout(program.template), "test", plan.size, None, {}, store="bucket")
    notices = {30: [Fault("notice", "t0"), Fault("notice", "t1")], 10**9: [Fault("join", "t2")]}
    result = cm.run(program, Watched(0, 2, faults=notices), plan=plan)
    np.testing.assert_allclose(result["Y"], expected_chain())
    assert result.stats["tiles_saved"] > 0 and result.stats["tiles_recomputed"] == 0


def test_a_spot_node_may_go_during_delivery_with_its_checkpoint_unwritten(tmp_path, monkeypatch):
    def look(cluster, work):
        if isinstance(work, Write):
            cluster.kill(["t0"])

    monkeypatch.setattr(uploads, "PACK_BYTES", 1)
    monkeypatch.setattr(writing, "REGION_BYTES", 2 * X.nbytes)
    program, plan = chain(tall := np.tile(X, (8, 1)), 1)
    plan = cm.Plan.of(plan.layout(program.template), "test", ClusterSize(1, 1), None, {})
    for seed in range(4):
        cluster = Watched(1, 1, seed=seed, look=look)
        cm.run(program, cluster, plan=plan, workdir=tmp_path, out=tmp_path)
        np.testing.assert_allclose(np.load(tmp_path / "Y.npy"), np.tanh(tall @ W))


def interrupt_after(events):
    def look(cluster, work):
        if cluster.events >= events:
            raise KeyboardInterrupt

    return Watched(0, 2, look=look)


@pytest.mark.usefixtures("long_jobs")
def test_a_run_resumes_from_the_folder_beside_its_outputs(tmp_path):
    program, plan = chain(X)
    with pytest.raises(KeyboardInterrupt):
        cm.run(program, interrupt_after(0), plan=plan, out=tmp_path / "out")
    assert not (tmp_path / "out.cumulon-work").exists()
    with pytest.raises(KeyboardInterrupt, match=r"kept in .*out\.cumulon-work\. Go on by"):
        cm.run(program, interrupt_after(60), plan=plan, out=tmp_path / "out")
    with pytest.raises(ValueError, match=r"out\.cumulon-work holds an unfinished run"):
        cm.run(program, Watched(0, 2), plan=plan, out=tmp_path / "out")
    result = cm.run(program, Watched(1, 0), out=tmp_path / "out", resume=True)
    np.testing.assert_allclose(result["Y"].compute(), expected_chain())
    assert result.stats["resumed"] and result.stats["tiles_written"] <= 6 * 8
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.usefixtures("long_jobs")
def test_a_resumed_loop_has_only_its_last_iterations_left_to_rent_nodes_for(tmp_path, monkeypatch):
    (program, plan), left, start = chain(X), [], Coordinator.start
    with pytest.raises(KeyboardInterrupt):
        cm.run(program, interrupt_after(60), plan=plan, workdir=tmp_path)

    def start_and_look(coordinator, now):
        commands = start(coordinator, now)
        left.append(backlog_of(coordinator).left.sum())
        return commands

    monkeypatch.setattr(Coordinator, "start", start_and_look)
    result = cm.run(program, Watched(0, 2), workdir=tmp_path, resume=True)
    assert left == [result.stats["tiles_written"] / 8]


@pytest.mark.parametrize(
    ("out", "workdir"),
    [
        ("s3://bucket/a/results/", "s3://bucket/a/results.cumulon-work"),
        ("s3://bucket/", "s3://bucket"),
        ("s3://bucket", "s3://bucket"),
    ],
)
def test_the_default_work_directory_stays_in_the_outputs_bucket(out, workdir):
    assert workdir_beside(out) == workdir


def test_the_primary_store_needs_a_primary_node_and_the_bucket_no_io_policy():
    program = cm.Program(Y=cm.ones(3) + 1)
    with pytest.raises(ValueError, match="needs at least one"):
        cm.run(program, Watched(0, 2), store="nodes")
    with pytest.raises(ValueError, match="give --store nodes"):
        cm.run(program, Watched(1, 2), store="bucket", io_policy="write-primary")
    with pytest.raises(ValueError, match="unknown store 's3'"):
        cm.run(program, store="s3")


def test_an_input_that_is_read_once_is_never_held_and_one_read_often_is_loaded_once(tmp_path):
    np.save(tmp_path / "X.npy", X)
    x, held = cm.load(tmp_path / "X.npy"), set()
    cluster = Watched(0, 2, look=lambda cluster, _: held.update(k.matrix for k in cluster.held()))
    np.testing.assert_allclose(cm.run(cm.Program(G=x.T @ x), cluster, tile=6)["G"], X.T @ X)
    assert 0 not in held and not cluster.count(Load)

    power = cm.iterate(lambda v: x.T @ cm.tanh(x @ v) / 50, cm.ones(6), 5).state
    result = cm.run(cm.Program(v=power), cluster := Watched(0, 2), tile=6)
    np.testing.assert_allclose(result["v"], after_passes(5))
    assert sum(len(w.keys) for w in cluster.sent if isinstance(w, Load) and w.keys[0][0] == 0) == 8
    assert not any(key.matrix == 0 for w in cluster.sent if isinstance(w, Sync) for key in w.reads)


@pytest.mark.parametrize("format", ["npy", slow("zarr")])
@pytest.mark.parametrize("hit_at", [None, 40])
def test_a_large_output_is_written_as_it_is_computed(format, hit_at, tmp_path, monkeypatch):
    tall = RNG.normal(size=(4000, 40))
    np.save(tmp_path / "X.npy", tall)
    monkeypatch.setattr(writing, "REGION_BYTES", tall.nbytes // 35)
    held = []
    faults = {hit_at: turnover(0)} if hit_at else {}
    cluster = Watched(0, 2, faults=faults, look=lambda c, _: held.append(len(c.held())))
    cluster.machine = local_machine(1, tall.nbytes / 2)
    cluster.store_bytes = tall.nbytes / 2
    program = cm.Program(Y=cm.tanh(cm.load(tmp_path / "X.npy")))
    result = cm.run(program, cluster, tile=40, out=tmp_path / "out", format=format)
    np.testing.assert_array_equal(result["Y"].compute(), np.tanh(tall))
    assert max(held) <= 30 and result.stats["tiles_written"] <= 100 + 30 * bool(hit_at)
    regions = [work.number for work in cluster.sent if isinstance(work, Write)]
    assert len(regions) <= len(set(regions)) + 6 * bool(hit_at)


def streaming_run(tmp_path, monkeypatch, split, look):
    """Scales the columns of a file, on nodes whose memory holds a small part of it."""
    np.save(tmp_path / "X.npy", tall := RNG.normal(size=(600, 8)))
    monkeypatch.setattr(writing, "REGION_BYTES", tall.nbytes // 35)
    program = cm.Program(Y=cm.load(tmp_path / "X.npy") * tall[0])
    layout = Layout(program.template, Tiling.fixed(program.template.lengths, 4), (split,))
    plan = cm.Plan.of(layout, "test", ClusterSize(0, 2), None, {}, store="bucket")
    cluster = Watched(0, 2, look=look)
    cluster.machine = local_machine(1, 32 * tall[:4, :4].nbytes)
    result = cm.run(program, cluster, plan=plan, out=tmp_path / "out")
    np.testing.assert_array_equal(result["Y"].compute(), tall * tall[0])


def test_a_streamed_output_takes_little_room_if_its_columns_are_split(tmp_path, monkeypatch):
    held = []
    streaming_run(tmp_path, monkeypatch, Split(1, 2, 1), lambda c, _: held.append(len(c.held())))
    assert max(held) <= 300 / 4


def test_a_product_with_a_large_operand_is_cut_into_bands_of_that_size():
    program = cm.Program(Y=cm.asarray(np.ones((600, 20))) @ np.ones((20, 20)))
    layout = Layout(program.template, Tiling.fixed(program.template.lengths, 10), (Split(1, 1, 1),))
    bands = in_bands(program.template.jobs[0], layout, [Block(0, range(60), range(2))], 1)
    assert [len(band.rows) for band in bands] == [2] * 30


def test_progress_follows_the_bands_of_a_streamed_output(tmp_path, monkeypatch):
    shares, at_each_band = [0], []

    def look(_, work):
        if isinstance(work, Compute):
            at_each_band.append(shares[-1])

    with progress_to(shares.append):
        streaming_run(tmp_path, monkeypatch, Split(8, 1, 1), look)
    assert 0.35 < at_each_band[len(at_each_band) // 2] < 0.5


def test_a_run_that_starts_before_its_nodes_loads_its_inputs_once():
    program, plan = chain(X, 2)
    cluster = Watched(0, 2, faults={10**9: [Fault("join", "t2")]})
    cluster.agents.clear()
    np.testing.assert_allclose(cm.run(program, cluster, plan=plan)["Y"], expected_chain(2))
    loaded = [key for work in cluster.sent if isinstance(work, Load) for key in work.keys]
    assert len(loaded) == len(set(loaded))


@pytest.mark.usefixtures("long_jobs")
def test_an_input_that_no_longer_fits_the_survivors_gives_up_its_room(tmp_path):
    np.save(tmp_path / "X.npy", X)
    x, held = cm.load(tmp_path / "X.npy"), []
    power = cm.iterate(lambda v: x.T @ cm.tanh(x @ v) / 50, cm.ones(6), 9, lambda _, v: v.max() > 9)

    def look(cluster, _):
        held.append(sum(key.matrix == 0 for key in cluster.held()))

    cluster = Watched(0, 4, losses={12: ["t1", "t2", "t3"]}, look=look)
    cluster.store_bytes = 3 * X.nbytes
    with pytest.warns(RuntimeWarning, match="did not converge"):
        result = cm.run(cm.Program(v=power.state), cluster, tile=6)
    np.testing.assert_allclose(result["v"], after_passes(9))
    assert (max(held), held[-1]) == (8, 0)


def test_too_few_nodes_for_the_results_wait_for_more():
    program, plan = chain(X)
    faults = {30: turnover(0)[:3], 10**9: [Fault("join", "t3")]}
    sizes = []

    def look(cluster, work):
        if isinstance(work, Restore):
            sizes.append(len(cluster.agents))

    cluster = Watched(0, 2, faults=faults, look=look)
    cluster.store_bytes = 3.5 * X.nbytes
    np.testing.assert_allclose(cm.run(program, cluster, plan=plan)["Y"], expected_chain())
    assert set(sizes) == {2}


@pytest.mark.usefixtures("long_jobs")
def test_an_input_that_crowds_on_the_first_node_is_spread_when_more_join(tmp_path):
    np.save(tmp_path / "X.npy", X)
    x = cm.load(tmp_path / "X.npy")
    power = cm.iterate(
        lambda v: x.T @ cm.tanh(x @ v) / 50, cm.ones(6), 9, lambda _, v: v.max() > 1e9
    )
    joins = {8: [Fault("join", f"t{n}") for n in (1, 2, 3)]}
    holders = set()

    def look(cluster, work):
        for address, agent in cluster.agents.items():
            if any(key.matrix == 0 for key in agent.tiles_of(cluster.run).store.tile_keys()):
                holders.add(address)

    with pytest.warns(RuntimeWarning, match="did not converge"):
        result = cm.run(cm.Program(v=power.state), Watched(0, 1, faults=joins, look=look), tile=6)
    np.testing.assert_allclose(result["v"], after_passes(9))
    assert len(holders) >= 3


@pytest.mark.parametrize(("primary", "lost"), [(1, "t0"), (2, "p1")])
@pytest.mark.parametrize("event", [40, *map(slow, range(5, 200, 15))])
def test_without_a_plan_primary_nodes_stream_a_large_output_too(
    primary, lost, event, tmp_path, monkeypatch
):
    np.save(tmp_path / "X.npy", tall := RNG.normal(size=(2000, 40)))
    monkeypatch.setattr(writing, "REGION_BYTES", tall.nbytes // 120)
    cluster = Watched(primary, 2, faults={event: [Fault("kill", lost)]})
    cluster.machine = local_machine(1, tall.nbytes)
    program = cm.Program(Y=cm.tanh(cm.load(tmp_path / "X.npy")))
    result = cm.run(program, cluster, tile=40, out=tmp_path / "out")
    np.testing.assert_array_equal(result["Y"].compute(), np.tanh(tall))
    assert result.stats["hits"] == 1 and not cluster.count(Sync)
    # Each tile lies in three or four regions.
    assert result.stats["bytes_to_primary"] <= 1.2 * tall.nbytes
