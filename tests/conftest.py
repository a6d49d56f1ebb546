import gc
import signal
from contextlib import closing, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from botocore.hooks import EventAliaser
from botocore.loaders import create_loader
from threadpoolctl import threadpool_limits

import cumulon as cm
from cumulon.cli.commands.demo import paper_rsvd_1
from cumulon.cli.main import main
from cumulon.language.semantics import tsqr
from cumulon.plans.lowering.template_cache import TEMPLATES
from cumulon.runtime.backends.dask import fork_server
from cumulon.runtime.backends.dask.environment import read_at_start_up
from cumulon.runtime.preparation import LAYOUTS
from tests.support import preloaded, settings
from tests.support.helpers import ROOT
from tests.support.s3_proxy import S3Proxy


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    """Each full collection would otherwise walk every library that any test imports."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Nor should it walk what earlier tests have loaded, such as boto's service models."""
    gc.collect()
    gc.freeze()


def _but_for_ample_spare_memory(environment):
    """Each size of node would get a server of its own. Tests of memory use small nodes."""
    settings = read_at_start_up(environment)
    if int(settings["MALLOC_TRIM_THRESHOLD_"]) >= preloaded.AMPLE_SPARE_BYTES:
        del settings["MALLOC_TRIM_THRESHOLD_"]
    return settings


@pytest.fixture(scope="session", autouse=True)
def kept_fork_servers():
    """A fork server ends with its last cluster. Kept, it spares each test an import of Dask."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fork_server, "_servers", {})
        patch.setattr(fork_server, "read_at_start_up", _but_for_ample_spare_memory)
        yield


@pytest.fixture(scope="module", autouse=True)
def preloaded_nodes(request):
    """Unless the module is about how real nodes start, or about their memory."""
    is_real = request.node.get_closest_marker("real_nodes")
    with nullcontext() if is_real else preloaded.local_clusters():
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_boto_tables():
    """Each boto session would parse megabytes of service models, and rename each event, again."""
    rename, renamed = EventAliaser._alias_event_name, {}

    def rename_once(aliaser, event):
        return renamed.get(event) or renamed.setdefault(event, rename(aliaser, event))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("botocore.session.create_loader", cache(create_loader))
        patch.setattr(EventAliaser, "_alias_event_name", rename_once)
        yield


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """On small matrices and busy cores, the oracles' threads only wait for each other."""
    with threadpool_limits(1):
        yield


@pytest.fixture(autouse=True)
def nothing_compiled():
    """A test may change what the compiler or the time model does."""
    TEMPLATES.clear()
    LAYOUTS.clear()


@pytest.fixture
def long_jobs(monkeypatch):
    settings.job_by_job(monkeypatch)


@pytest.fixture
def no_chart_library(monkeypatch):
    """It takes seconds to bundle, and only a browser runs it."""
    monkeypatch.setattr("cumulon.reports.html.chart_library", str)


@pytest.fixture
def blank_charts(monkeypatch, no_chart_library):
    """Charts are built but saved empty, and maps are small. The reports' tests check them."""
    from matplotlib.figure import Figure

    monkeypatch.setattr("cumulon.optimizer.search.plan_map.SIDE", 2)
    savefig = Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda _, *to, **how: savefig(Figure((1, 1)), *to, **how)
    )


@pytest.fixture
def shared():
    """The folder of real data files, which is not part of the project."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared is not here")
    return folder


@pytest.fixture(scope="session")
def paper_advice():
    return cm.optimize(
        paper_rsvd_1(), machine="c1.medium", market="ec2-2014", primary=3, one_bid=True
    )


@pytest.fixture(scope="session")
def brief_advice():
    """The same problem with a smaller search, for tests of how advice is shown."""
    terms = {"one_bid": True, "simulations": 2000, "max_transient": 40}
    return cm.optimize(paper_rsvd_1(), machine="c1.medium", market="ec2-2014", primary=3, **terms)


@pytest.fixture(scope="module")
def refilled():
    """Gives a cluster of one primary node and so many transient ones. Only lost ones start anew."""
    with cm.LocalCluster(primary=1, threads=1) as cluster:

        def refill(transient):
            cluster.add(transient=1 + transient - len(cluster.nodes))
            return cluster

        yield refill


@pytest.fixture
def s3_proxy():
    """S3 for this process, and for the local clusters that it starts from now on."""
    with closing(S3Proxy()) as proxy, proxy.as_aws():
        yield proxy


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main([str(a) if isinstance(a, Path | int | float) else a for a in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=end.value.code, out=out, err=err)

    return run


@pytest.fixture
def small_qr_bands(monkeypatch):
    """Gives the QR of a tiny matrix several bands and levels, as a large one has."""
    monkeypatch.setattr(tsqr, "BAND_ELEMENTS", 1)
    monkeypatch.setattr(tsqr, "MIN_BAND_RATIO", 2)
