"""Large tiles are read from their holder's memory, on real processes that are really killed."""

import asyncio
import errno
import os
import signal

import numpy as np
import pytest

import cumulon as cm
from cumulon.runtime.backends.dask.transport import loans
from tests.support.helpers import same_bits

A = np.random.default_rng(0).normal(size=(800, 800))


def program(a):
    return cm.Program(Y=cm.tanh(a @ a) @ a)


def run(a, cluster):
    return cm.run(program(a), cluster, tile=400)


@pytest.fixture(scope="module")
def expected():
    result = run(cm.asarray(A), None)["Y"]
    np.testing.assert_allclose(result, np.tanh(A @ A) @ A, atol=1e-9)
    return result


def on_nodes(cluster, code):
    """Runs it in `loans`, and returns each node's `found`."""
    call = f"(exec({code!r}, names := vars(__import__('sys').modules[{loans.__name__!r}])), names)"
    return list(cluster.connection.client.run(eval, f"{call}[1].get('found')").values())


COUNT = "found = []; copy = _copy; _copy = lambda *a: (found.append(a[0]), copy(*a))"


def test_nodes_keep_a_persisted_matrix_and_outlive_the_loss_of_its_copy(expected):
    with cm.LocalCluster(1, 1, threads=1) as cluster:
        kept = cm.asarray(A).persist(cluster, tile=400)
        on_nodes(cluster, COUNT)
        first, second = run(kept, cluster), run(kept, cluster)
        assert (
            second.stats["bytes_to_transient"] <= first.stats["bytes_to_transient"] - A.nbytes / 2
        )
        assert any(on_nodes(cluster, ""))
        hit = cm.run(program(kept), cluster, tile=400, hit_at=0.4)
        assert hit.stats["hits"] == 1
        cluster.add(transient=1)
        assert all(
            same_bits(each["Y"], expected) for each in (first, second, hit, run(kept, cluster))
        )


def test_tiles_take_the_socket_where_the_system_refuses_reads(expected, monkeypatch):
    refusals = []

    def refuse(*_):
        refusals.append(True)
        raise loans.ReadRefused(errno.EPERM, "not permitted")

    monkeypatch.setattr(loans, "_copy", refuse)
    with cm.LocalCluster(1, 1, threads=1) as cluster:
        on_nodes(cluster, "def _copy(*_): raise ReadRefused()")
        result, first = run(cm.asarray(A), cluster), len(refusals)
        assert same_bits(result["Y"], expected)
        assert same_bits(run(cm.asarray(A), cluster)["Y"], expected)
    assert (result.stats["hits"], len(refusals)) == (0, first) and first


@pytest.mark.parametrize("reader", ["driver", "primary"])
def test_a_holder_that_dies_during_a_loan_is_an_ordinary_hit(reader, expected, monkeypatch):
    with cm.LocalCluster(1, 1, threads=1) as cluster:
        victim = cluster.nodes[1].pid
        if reader == "driver":
            copy = loans._copy

            def spoil(pid, address, target):
                if pid != victim:
                    return copy(pid, address, target)
                target[:] = np.nan
                return os.kill(victim, signal.SIGKILL)

            monkeypatch.setattr(loans, "_copy", spoil)
        else:
            spoil = f"(a[2].fill(np.nan), os.kill({victim}, 9)) if a[0] == {victim} else copy(*a)"
            on_nodes(cluster, f"copy = _copy; _copy = lambda *a: {spoil}")
        a = cm.asarray(A)
        # The second product reads tiles of the first from both nodes.
        result = cm.run(cm.Program(Y=(b := cm.tanh(a @ a)) @ b), cluster, tile=400)
    assert result.stats["hits"] == 1
    assert same_bits(result["Y"], (b @ b).compute(tile=400))


def test_a_loan_does_not_count_once_its_run_has_ended():
    lender = loans.Lender()
    first, second = (loans.Loan(*lender.lend("run", A)["loan"]) for _ in range(2))
    assert same_bits(asyncio.run(loans.Borrower().read(first, 700, 200)), A[700:])
    assert lender.take_back("run", first.number) == {}
    lender.end_run("run")
    assert "missing" in lender.take_back("run", second.number)
    assert lender.lend("run", A.T) is lender.lend("run", A[:10]) is None
