"""What a real IPython kernel, on loopback, sends to its notebook during a run."""

import pytest
from jupyter_client.manager import KernelManager

pytestmark = pytest.mark.broad

START = """
import cumulon as cm
from cumulon.reports.text import progress

X = cm.random.normal(size=(40, 8), seed=0)
program = cm.Program(Y=X.T @ cm.tanh(X))
progress.NOTEBOOK_REFRESH_SECONDS = 0
"""
SEARCH = 'machine="c1.medium", market="ec2-2014", primary=1, simulations=100, max_transient=2'


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    """Gives the kind and content of each output of a cell."""
    folder = tmp_path_factory.mktemp("kernel")

    def run(code):
        sent = []
        client.execute_interactive(code, output_hook=sent.append, timeout=60)
        outputs = [(message["msg_type"], message["content"]) for message in sent]
        return [output for output in outputs if output[0] not in ("status", "execute_input")]

    manager = KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        assert run(START) == []
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    ("call", "label"),
    [
        ("(X.T @ X).compute(tile=4)", "Running"),
        ("cm.compute(X.sum(), X.T @ X, tile=4)", "Running"),
        ("cm.run(program, tile=4)", "Running"),
        (f"cm.optimize(program, {SEARCH})", "Planning"),
    ],
)
def test_one_bar_advances_and_is_cleared(run_cell, call, label):
    outputs = run_cell(f"progress.QUIET_SECONDS = 0; done = {call}")
    kinds, contents = zip(*outputs, strict=True)
    assert kinds == ("display_data", *["update_display_data"] * (len(kinds) - 1))
    assert len({content["transient"]["display_id"] for content in contents}) == 1
    *bars, last = (content["data"] for content in contents)
    assert all(bar["text/html"].startswith(f"{label} <progress") for bar in bars)
    shares = [int(bar["text/plain"].split()[1].rstrip("%")) for bar in bars]
    assert shares == sorted(shares) and shares[0] < shares[-1]
    assert not any(last.values())


def test_a_quick_run_leaves_nothing(run_cell):
    assert run_cell("progress.QUIET_SECONDS = 3600; done = cm.run(program)") == []


def test_a_failed_run_clears_its_bar(run_cell):
    call = "cm.linalg.inv(0 * (X.T @ X)).compute(tile=4)"
    *_, (_, cleared), (kind, _) = run_cell(f"progress.QUIET_SECONDS = 0; {call}")
    assert (any(cleared["data"].values()), kind) == (False, "error")
