"""A loop's counter, and the batches and slices that follow from it."""

import numpy as np
import pytest
from scipy.sparse import csr_array, issparse

import cumulon as cm
from cumulon.optimizer.catalog.presets import find_machine
from cumulon.plans.operators.iterations import Window
from cumulon.plans.physical.input_access import streaming_cost
from cumulon.plans.physical.lineage import lineage
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.protocol import Batch, Compute
from cumulon.runtime.scheduler import input_placement
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.grid import Tiling
from tests.support.helpers import assert_close, hand_plan, same_bits
from tests.support.recovery_oracle import tiles_read_by
from tests.support.simulated import SimulatedCluster
from tests.unit.language.test_graph_json import from_graph, graph_of, load

RNG = np.random.default_rng(0)
X = RNG.normal(size=(23, 5)) * (RNG.random((23, 5)) < 0.3)
y = RNG.normal(size=23)


def eager_iterate(step, state, count, counter=True):
    for i in range(count):
        state = step(state, i)
    return (state,)


def eager_batch(a, i, size):
    return np.take(a, range(i * size, (i + 1) * size), axis=0, mode="wrap")


def descend(X, y, steps=12, size=7, iterate=cm.iterate, batch=cm.batch):
    def step(w, i):
        rows = batch(X, i, size)
        return w - 0.1 / (1 + i) * rows.T @ (rows @ w - batch(y, i, size))

    return iterate(step, np.ones(X.shape[1]), steps, counter=True)[0]


def descended(X, y, **options):
    return descend(X, y, iterate=eager_iterate, batch=eager_batch, **options)


def dense(value):
    return value.toarray() if issparse(value) else value


def windows_of(program):
    return [job for job in program.template.jobs if job.window]


class Watched(SimulatedCluster):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.works = []

    def send(self, command):
        self.works.append(command.work)
        super().send(command)


def test_each_loop_has_its_own_counter_from_zero():
    def epoch(seen, e):
        def step(seen, i):
            return cm.concat([seen[1:], (10 * e + i).reshape(1)])

        return cm.iterate(step, seen, 3, counter=True).state

    seen = cm.iterate(epoch, cm.zeros(6, int), 2, counter=True).state
    assert seen.compute(tile=4).tolist() == [0, 1, 2, 10, 11, 12]
    total, n_iter, _ = cm.iterate(lambda s, i: s + i, 0, 50, lambda _, s: s > 20, counter=True)
    assert cm.compute(total, n_iter) == (21, 7)


@pytest.mark.parametrize("size", [7, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 23))])
@pytest.mark.parametrize("kind", ["dense", "sparse", "computed", "file"])
def test_mini_batches_give_numpys_result_and_the_same_bits_through_a_hit(kind, size, tmp_path):
    np.save(tmp_path / "X.npy", X)
    lazy = {
        "dense": lambda: cm.asarray(X),
        "sparse": lambda: cm.asarray(csr_array(X)),
        "computed": lambda: cm.asarray(X) @ cm.eye(5),
        "file": lambda: cm.load(tmp_path / "X.npy"),
    }[kind]()
    program = cm.Program(w=descend(lazy, cm.asarray(y), size=size))
    plan = hand_plan(program, 3, lambda _: (2, 2, 1))
    calm = cm.run(program, SimulatedCluster(1, 2), plan=plan)["w"]
    assert_close(calm, descended(X, y, size=size))
    hit = cm.run(program, SimulatedCluster(1, 2), plan=plan, hit_at=0.5)
    assert hit.stats["hits"] == 1
    assert same_bits(hit["w"], calm)


@pytest.mark.parametrize("wrap", [np.asarray, csr_array])
@pytest.mark.parametrize("i", [0, 3, 5, -1, np.int8(100)])
def test_a_python_integer_picks_a_batch_too(i, wrap):
    assert_close(dense(cm.batch(wrap(X), i, 7).compute(tile=4)), eager_batch(X, int(i), 7))
    assert_close(cm.batch(y, i, 7).compute(tile=4), eager_batch(y, int(i), 7))


@pytest.mark.parametrize(
    "pick",
    [
        lambda X, e, i: X[i],
        lambda X, e, i: X[-1 - i, :2],
        lambda X, e, i: X[i + 4 * e, i],
        lambda X, e, i: X[..., (e + i) % 5, None],
        lambda X, e, i: X[i * 5 : (i + 1) * 5],
        lambda X, e, i: X[(start := (e * 4 + i) % 3 * 7) : start + 7, 1:],
        lambda X, e, i: X[:, e : 2 + e],
        lambda X, e, i: X[:, 0][np.minimum(i, 2) * 3 : 3 * (np.minimum(i, 2) + 1)],
        lambda X, e, i: (X @ X.T + i)[-i // 2],
    ],
)
def test_an_index_of_counters_means_what_it_does_in_numpy(pick):
    def total(X, iterate):
        def epoch(total, e):
            return iterate(lambda t, i: t / 2 + pick(X, e, i), total, 4, counter=True)[0]

        return iterate(epoch, np.zeros(pick(np.ones(X.shape), 0, 0).shape), 2, counter=True)[0]

    program = cm.Program(Y=total(cm.asarray(X), cm.iterate))
    assert windows_of(program)
    assert_close(cm.run(program, tile=4)["Y"], total(X, eager_iterate))


@pytest.mark.parametrize("wrap", [np.asarray, csr_array])
def test_an_index_of_counters_is_a_view_that_can_be_written(wrap):
    def step(state, i):
        A, v = state
        row, rows = A[i - 1], A[4 * i : 4 * i + 4]
        row += 1
        A[4 * i : 4 * (i + 1), 1] = v[i : i + 4]
        A[:, i : i + 2] *= 2
        v[2 * i : 2 * i + 3] = rows[:3].sum(axis=1)
        return A, v

    found = cm.compute(*cm.iterate(step, (cm.asarray(wrap(X)), y), 4, counter=True).state, tile=4)
    for lazy, expected in zip(found, eager_iterate(step, (X.copy(), y.copy()), 4)[0], strict=True):
        assert_close(dense(lazy), expected)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda A, i: A[i * 7 : (i + 1) * 7], IndexError, "21:28.*cm.batch"),
        (lambda A, i: A[i * 8], IndexError, "comes to 24"),
        (lambda A, i: A[i - 2 : i + 1], IndexError, "-2:1"),
        (lambda A, i: A[:i], IndexError, "one length.*cm.batch"),
        (lambda A, i: A[i : 2 * i], IndexError, "one length"),
        (lambda A, i: A[i : i + 4 : 2], IndexError, "one length"),
        (lambda A, i: cm.batch(A, i, 24), ValueError, "at most 23"),
        (lambda A, i: cm.batch(A, i, 0), ValueError, "at least 1"),
        (lambda A, i: cm.batch(A, i / 2, 2), TypeError, "one integer"),
        (lambda A, i: cm.batch(A, 0.5, 2), TypeError, "whole number"),
        (lambda A, i: cm.batch(A.sum(), i, 1), ValueError, "no rows"),
    ],
)
def test_a_bad_batch_or_slice_fails_on_its_line(step, error, message):
    with pytest.raises(error, match=f"test_batches.py.*{message}"):
        cm.iterate(lambda s, i: s + step(cm.asarray(X), i).sum(), 0.0, 4, counter=True)


def test_any_lazy_integer_picks_a_batch():
    def step(state):
        total, i = state
        return total + cm.batch(X, i, 7), i + 3

    total, _ = cm.iterate(step, (cm.zeros((7, 5)), -2), 4).state
    assert_close(total.compute(tile=4), sum(eager_batch(X, i, 7) for i in (-2, 1, 4, 7)))


@pytest.mark.parametrize("wrap", [np.asarray, csr_array])
def test_each_epoch_may_shuffle_the_rows_anew(wrap):
    def program():
        rng, A = cm.random.default_rng(0), cm.asarray(wrap(X))

        def epoch(state):
            order = rng.permutation(23)
            rows, targets = A[order], cm.asarray(y)[order]
            return state[0] + descend(rows, targets, 3), state[2], order

        start = cm.zeros(5), cm.arange(23), cm.arange(23)
        return cm.Program(**dict(zip("wab", cm.iterate(epoch, start, 2).state, strict=True)))

    result = cm.run(program(), SimulatedCluster(1, 2), tile=4, hit_at=0.7)
    assert (result["a"] != result["b"]).any()
    expected = (descended(X[result[key]], y[result[key]], steps=3) for key in "ab")
    assert_close(result["w"], sum(expected))


def test_a_slice_that_passes_the_end_after_more_iterations_than_expected_fails_the_run():
    def step(total, i):
        return total + cm.asarray(y)[i * 7 : (i + 1) * 7].sum()

    total = cm.iterate(step, 0.0, 9, lambda _, new: new > 1e9, expected_iter=2, counter=True).state
    with pytest.raises(IndexError, match=r"test_batches.py.*21:28"):
        total.compute()


def test_an_iteration_reads_and_a_recovery_needs_only_the_tiles_of_its_batch():
    program = cm.Program(w=descend(cm.asarray(X), y))
    template = program.template
    layout = hand_plan(program, 4, lambda _: (1, 1, 1)).layout(template)
    job = next(job for job in windows_of(program) if job.shape == (7, 5))
    for i in range(8):
        for row, rows in enumerate([range(4), range(4, 7)]):
            wanted = np.zeros((1, 2, 2), bool)
            wanted[0, row, 1] = True
            (needed,) = lineage(job.in_iteration([i + 1]), layout.tiling, wanted).values()
            read = tiles_read_by(layout, job.in_iteration([i + 1]), 0, row, 1)
            expected = {((7 * i + each) % 23 // 4, 1) for each in rows}
            assert {tuple(at) for at in np.argwhere(needed)} == {at[1:] for at in read} == expected


def test_a_streamed_file_is_read_once_an_epoch_and_within_batches(tmp_path, monkeypatch):
    tall, regions, reads = RNG.normal(size=(120, 5)), [], WatchedSource.reads
    np.save(tmp_path / "X.npy", tall)
    monkeypatch.setattr(
        input_placement.InputPlacement, "streamed", lambda self, _: self._streamable
    )
    monkeypatch.setattr(
        WatchedSource, "reads", lambda *given: regions.extend(given[1]) or reads(*given)
    )
    program, cluster = (
        cm.Program(w=descend(cm.load(tmp_path / "X.npy"), tall[:, 0], 30, 8)),
        Watched(1, 2),
    )
    assert_close(
        cm.run(program, cluster, tile=30)["w"], descended(tall, tall[:, 0], steps=30, size=8)
    )
    assert [rows.start for rows, _ in regions] == [0, 30, 60, 90] * 2
    assert not any(isinstance(work, Compute) for work in cluster.works)


def test_a_node_fetches_only_the_tiles_of_the_batches_that_it_comes_to():
    program = cm.Program(w=descend(cm.asarray(RNG.normal(size=(400, 5))), np.ones(400), 30, 2))
    cluster = Watched(3, 0)
    cm.run(program, cluster, tile=20)
    assert any(isinstance(work, Batch) for work in cluster.works)
    assert all(key.row < 3 and key.column < 3 for _, key in cluster.fetches)
    assert 0 < len(cluster.fetches) == len(set(cluster.fetches))


@pytest.mark.parametrize("density", [1, pytest.param(0.01, marks=pytest.mark.slow)])
def test_three_epochs_over_two_million_rows_cost_three_passes(density):
    rows, columns, size = 2_000_000, 100, 1024
    steps = 3 * -(-rows // size)
    data = cm.placeholder((rows, columns), density, name="X"), cm.placeholder(rows, name="y")
    program = cm.Program(w=descend(*data, steps, size))
    template = program.template
    assert template.flops == pytest.approx(
        3 * 4 * rows * columns * density, rel=0.02 / density**0.7
    )
    advice = cm.optimize(program, machine="m7i.xlarge", primary=1, max_transient=1, simulations=100)
    layout = advice.plan.layout(template)
    for matrix in template.windowed:
        passes = sum(
            j.runs * layout.read_factors[j.number - 1].get(matrix, 0) for j in template.jobs
        )
        assert passes == pytest.approx(3, rel=0.001)
    assert max(m.nbytes for m in template.matrices[len(template.inputs) :]) <= 8 * size * columns


def test_a_streamed_batch_is_priced_as_its_share_of_the_file():
    data, machine = (cm.placeholder((10**8, 100)), cm.placeholder(10**8)), find_machine("m7i.large")
    template = cm.Program(w=descend(*data, 300_000, 1000)).template
    splitter = Splitter(template, machine, policy=StorePolicy(store="bucket"))
    timed = splitter.fastest([Tiling.fixed(template.lengths, 10_000)], ClusterSize(1, 0))
    (job,) = (job for job in template.jobs if job.shape == (1000, 100))
    seconds, cost = timed.job_seconds[job.number - 1], streaming_cost(timed.layout, job.reads[0])
    assert job.reads[0] in timed.streamed and timed.are_short[job.number - 1]
    assert cost == pytest.approx((3 * 10**4, 3 * 8 * 10**10))
    assert 8e5 / machine.bucket_speed.node_bytes_per_second < seconds
    assert seconds < machine.bucket_speed.request_seconds(8e6) / 5


def test_only_a_batch_of_a_matrix_is_computed_where_that_saves_work_or_room():
    A, S = cm.placeholder((10**5, 200)), cm.placeholder((10**5, 200), 0.001)

    def stores_whole(make, steps):
        def step(total, i):
            return total + cm.batch(make(total), i, 100).sum(axis=0)

        template = cm.Program(Y=cm.iterate(step, cm.zeros(200), steps, counter=True).state).template
        return any(job.shape == A.shape for job in template.jobs)

    assert stores_whole(lambda _: cm.tanh(A @ cm.ones((200, 200))), 3000)
    assert not stores_whole(lambda _: cm.tanh(A @ cm.ones((200, 200))), 30)
    assert not stores_whole(lambda total: A * total, 3000)
    assert not stores_whole(lambda _: (S - S.mean(axis=0)) / 2, 3000)


def test_mini_batches_travel_as_a_graph_and_a_bad_formula_does_not():
    program = cm.Program(w=descend(cm.asarray(X), y))
    graph = graph_of(program)
    assert same_bits(cm.run(from_graph(graph, load))["w"], cm.run(program)["w"])
    window = next(node for node in graph["nodes"] if node["op"] == "Window")
    for start in (
        [],
        ["i1"],
        [1, "add"],
        [1, 2],
        ["i0", 0, "remainder"],
        [1, "i0", "remainder"],
        ["eval"],
    ):
        window["values"]["start"] = start
        with pytest.raises(ValueError, match="malformed"):
            from_graph(graph, load)


def test_mini_batches_resume_in_a_program_that_is_built_again(tmp_path, monkeypatch):
    def program():
        return cm.Program(w=descend(cm.asarray(X), y))

    plan = hand_plan(program(), 4, lambda _: (1, 1, 1), [j.number for j in program().template.jobs])
    seen, check = [], Window.require_allowed

    def fail_once(op, iterations, length):
        seen.append(iterations)
        if seen.count((9,)) == 1 and iterations == (9,):
            raise ValueError("stopped")
        check(op, iterations, length)

    monkeypatch.setattr(Window, "require_allowed", fail_once)
    with pytest.raises(cm.CumulonError, match="stopped"):
        cm.run(program(), SimulatedCluster(1, 2), plan=plan, workdir=tmp_path)
    before = len(seen)
    resumed = cm.run(program(), SimulatedCluster(1, 2), workdir=tmp_path, resume=True)
    assert min(seen[before:]) > (1,)
    assert same_bits(resumed["w"], cm.run(program(), SimulatedCluster(1, 2), plan=plan)["w"])
