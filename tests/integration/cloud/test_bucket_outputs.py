"""Outputs that nodes write straight to a bucket, read back by the formats' own libraries."""

import io
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count

import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.io
import zarr
from werkzeug.wrappers import Response

import cumulon as cm
from cumulon.service.storage.output_versions import drafted_version, uploaded_version
from cumulon.tiles.formats import writing
from cumulon.tiles.formats.writing import OUTPUT_FORMATS, make_sink
from cumulon.tiles.io import multipart
from cumulon.tiles.io.lease import Lease
from cumulon.tiles.io.remote_folder import RemoteFolder
from cumulon.tiles.outputs.output_folder import output_folder
from tests.support import preloaded
from tests.support import s3_proxy as proxy_module
from tests.support.marks import slow, slow_except
from tests.support.processes import peak_resident_mib
from tests.support.settings import pass_to_every

A = np.random.default_rng(0).normal(size=(13, 11))
BY_REGIONS = ["npy", "csv", "parquet", "zarr"]
OLD, NEW = np.ones((2, 2)), np.full((2, 2), 2.0)
THREE = ["U.npy", "V.zarr", "W.parquet"]


@pytest.fixture
def out(s3_proxy, monkeypatch):
    pass_to_every(monkeypatch, Lease, renew_seconds=1000, expiry_seconds=0)
    return f"{s3_proxy.new_bucket()}/out"


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(writing, "REGION_BYTES", 400)
    monkeypatch.setattr(multipart, "MIN_PART_BYTES", 40)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 40)


def read(url):
    store, path = fsspec.url_to_fs(url)
    store.invalidate_cache()
    if url.endswith("zarr"):
        files = {name[len(path) + 1 :]: store.cat_file(name) for name in store.find(path)}
        wrap = zarr.core.buffer.cpu.Buffer.from_bytes
        return zarr.open_array({name: wrap(files[name]) for name in files}, mode="r")[...]
    if url.endswith("parquet"):
        return pd.read_parquet(path, filesystem=store).to_numpy()
    return {
        "npy": np.load,
        "npz": lambda file: np.load(file)["arr_0"],
        "csv": lambda file: np.loadtxt(file, delimiter=",", ndmin=2),
        "mtx": scipy.io.mmread,
    }[url[-3:]](io.BytesIO(store.cat_file(path)))


def uploads_in(url):
    bucket = url.split("/")[2]
    return fsspec.filesystem("s3").list_multipart_uploads(bucket) if url[:2] == "s3" else []


def left_in(url):
    """All that is billed: the outputs, any hidden folder, and unfinished uploads."""
    names = sorted({name.partition("/")[0] for name in RemoteFolder(url).listing()})
    return names + [f"upload {upload['Key']}" for upload in uploads_in(url)]


@contextmanager
def drafting(url, names, array):
    (folder := output_folder(url, names, False)).check()
    facts = array.shape, array.dtype, False, array.size
    with folder.drafting([make_sink(n, folder.draft_of(n), *facts) for n in names]) as sinks:
        yield folder, sinks


def fill(sink, array):
    if sink.on_driver:
        sink.write_whole(array)
    for number, region in reversed(list(enumerate(sink.regions))):
        sink.write(number, np.atleast_2d(array)[region])


def commit(folder, approve=lambda _: None):
    with folder.committed(approve):
        pass


def save(url, names, array):
    with drafting(url, names, array) as (folder, sinks):
        for sink in sinks:
            fill(sink, array)
        commit(folder)


@contextmanager
def cut_off(s3_proxy, is_last):
    """Refuses every request from the one for which `is_last` holds, as if the driver had died."""
    refused = []

    def app(environ, start):
        if refused or is_last(environ):
            refused.append(environ)
            return Response(status=403)(environ, start)
        return proxy_module._moto()(environ, start)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(s3_proxy, "_app", app)
        yield refused


@pytest.mark.parametrize("store", ["s3", "memory"])
@pytest.mark.parametrize("array", [A, slow(A.reshape(1, -1)), slow(A.ravel())])
def test_every_format_is_saved_in_parts(store, array, out, small_parts, tmp_path):
    url = out if store == "s3" else f"memory://{tmp_path.name}"
    names = [f"{format}.{format}" for format in sorted(OUTPUT_FORMATS)]
    save(url, names, array)
    assert left_in(url) == names
    for name in names:
        assert np.array_equal(read(f"{url}/{name}").ravel(), array.ravel()), name


@pytest.mark.slow
@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_empty_and_sparse_outputs_load_again(format, out):
    sparse = scipy.sparse.csr_array(A * (A > 1))
    program = cm.Program(E=cm.zeros((0, 3)), S=sparse, x=cm.asarray(A).max())
    result = cm.run(program, out=out, format=format)
    assert cm.load(f"{out}/E.{format}").shape == (0, 3)
    assert abs(result["S"] - sparse).max().compute() == 0
    assert result["x"].compute() == A.max()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["npy", "csv"])
@pytest.mark.parametrize("shape", [(6_000_000, 2), (2, 11_000_001)])
def test_no_part_is_smaller_than_s3_allows(format, shape, out, monkeypatch):
    monkeypatch.setattr(writing, "REGION_BYTES", 400)
    array = np.random.default_rng(0).integers(0, 9, shape, np.int8)
    save(out, [f"Y.{format}"], array)
    assert np.array_equal(read(f"{out}/Y.{format}"), array)


def test_more_parts_than_one_upload_takes_are_joined_within_the_bucket(
    out, s3_proxy, small_parts, monkeypatch
):
    monkeypatch.setattr(multipart, "MAX_PARTS", 3)
    monkeypatch.setattr(multipart, "MAX_PART_BYTES", 700)
    call = multipart.MultipartUpload._call

    def in_short_pages(upload, method, **arguments):
        return call(
            upload, method, **arguments | ({"MaxParts": 2} if method == "list_parts" else {})
        )

    monkeypatch.setattr(multipart.MultipartUpload, "_call", in_short_pages)
    save(out, ["Y.npy"], A)
    assert s3_proxy.total("GET", key=r"Y\.npy").bytes_read == 0
    assert np.array_equal(read(f"{out}/Y.npy"), A)
    assert left_in(out) == ["Y.npy"]


@pytest.mark.parametrize("format", slow_except(BY_REGIONS, "npy"))
def test_a_missing_part_is_an_error_and_the_older_output_stays(format, out, small_parts):
    save(out, [name := f"Y.{format}"], OLD)
    with (
        pytest.raises(RuntimeError, match="not whole"),
        drafting(out, [name], A) as (folder, [sink]),
    ):
        for number, region in list(enumerate(sink.regions))[1:]:
            sink.write(number, A[region])
        commit(folder)
    assert np.array_equal(read(f"{out}/{name}"), OLD)
    assert left_in(out) == [name]


def test_ctrl_c_removes_the_drafts_and_a_late_write_leaves_nothing(out, small_parts):
    with pytest.raises(KeyboardInterrupt), drafting(out, THREE, A) as (_, sinks):
        for sink in sinks:
            fill(sink, A)
        raise KeyboardInterrupt
    for sink in sinks:
        with pytest.raises(OSError):
            fill(sink, A)
    assert left_in(out) == []


@pytest.mark.parametrize("format", slow_except(BY_REGIONS, "npy", "parquet"))
def test_a_write_that_arrives_after_the_commit_does_no_harm(format, out, s3_proxy):
    name = f"Y.{format}"
    with ThreadPoolExecutor(1) as node:
        with drafting(out, [name], A) as (folder, [sink]):
            held = s3_proxy.inject("hold", key=name)
            late = node.submit(sink.write, 0, -A)
            assert held.reached.wait(30)
            fill(sink, A)
            commit(folder)
        held.release()
        assert isinstance(late.exception(), OSError)
    assert np.array_equal(read(f"{out}/{name}"), A)
    assert left_in(out) == [name]


def test_a_part_that_is_sent_again_during_the_commit_does_not_fail_it(out, monkeypatch):
    with drafting(out, ["Y.npy"], A) as (folder, [sink]):
        # Under some kinds of encryption, the same bytes get another ETag too.
        sink.write(0, -A)
        call, late = multipart.MultipartUpload._call, [A]

        def after_a_late_write(upload, method, **arguments):
            if method == "complete_multipart_upload" and late:
                sink.write(0, late.pop())
            return call(upload, method, **arguments)

        monkeypatch.setattr(multipart.MultipartUpload, "_call", after_a_late_write)
        commit(folder)
    assert np.array_equal(read(f"{out}/Y.npy"), A)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["slow down", "error", "cut request", "cut response"])
@pytest.mark.parametrize("kind", ["MULTIPART", "PUT", "COPY", "DELETE", "LIST"])
def test_requests_that_fail_are_sent_again(fault, kind, out, s3_proxy):
    save(out, THREE, OLD)
    faults = [s3_proxy.inject(fault, kind, skip=skip) for skip in (0, 1, 1, 1, 1)]
    save(out, THREE, NEW)
    assert faults[1].hits
    assert all(np.array_equal(read(f"{out}/{name}"), NEW) for name in THREE)
    assert left_in(out) == THREE


def values_in(url):
    """What a reader who knows nothing of journals finds."""
    whole = ("U.npy", "V.zarr/zarr.json", "W.parquet/part-00000.parquet")
    names = {name.partition("/")[0] for name in RemoteFolder(url).listing() if name in whole}
    return {name: read(f"{url}/{name}").min() for name in names}


def assert_no_mix_and_a_clean_next_run(url):
    assert len(set(values_in(url).values())) <= 1
    cm.load(f"{url}/U.npy")
    found = values_in(url)
    assert found in (dict.fromkeys(THREE, 1), dict.fromkeys(THREE, 2))
    save(url, ["Z.npy"], OLD)
    assert left_in(url)[:4] == [*THREE, "Z.npy"]
    save(url, ["U.npy"], OLD)
    assert left_in(url) == [*THREE, "Z.npy"]
    return found["U.npy"]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore:the outputs' drafts stay")
def test_a_driver_that_dies_at_any_change_leaves_no_mix_and_the_next_run_no_litter(out, s3_proxy):
    outcomes = []
    for step in count():
        save(url := f"{s3_proxy.new_bucket()}/out", THREE, OLD)

        def is_last(environ, changes=count(), step=step):  # noqa: B008
            return environ["REQUEST_METHOD"] not in ("GET", "HEAD") and next(changes) == step

        with cut_off(s3_proxy, is_last) as refused:
            try:
                save(url, THREE, NEW)
            except OSError:
                assert refused
        outcomes.append(assert_no_mix_and_a_clean_next_run(url))
        if not refused:
            break
    assert outcomes == sorted(outcomes) and min(map(outcomes.count, (1, 2))) > 8


DRIVER = """
import sys, numpy as np
from tests.integration.cloud.test_bucket_outputs import NEW, THREE, save
save(sys.argv[1], THREE, NEW)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "key", "skip", "outcome"),
    [
        ("PUT", "part-00000", 0, 1),
        ("PUT", "journal", 0, 1),
        ("DELETE", "out/V.zarr/zarr.json", 0, 2),
        ("COPY", "V.zarr/zarr.json", 0, 2),
        ("MULTIPART", "U.npy", 6, 2),
        ("DELETE", "draft.json", 0, 2),
    ],
)
def test_a_killed_driver(kind, key, skip, outcome, out, s3_proxy):
    save(out, THREE, OLD)
    hung = s3_proxy.inject("hang", kind, key, skip=skip)
    with subprocess.Popen([*preloaded.python(), "-c", DRIVER, out]) as driver:
        is_reached = hung.reached.wait(120)
        driver.kill()
    assert is_reached
    assert assert_no_mix_and_a_clean_next_run(out) == outcome


@pytest.mark.slow
def test_a_living_runs_draft_outlasts_another_runs_commit(out, monkeypatch):
    pass_to_every(monkeypatch, Lease, renew_seconds=0.2, expiry_seconds=1000)
    names = THREE[:2]
    with drafting(out, names, A) as (folder, sinks):
        fill(sinks[1], A)
        save(out, names, OLD)
        fill(sinks[0], A)
        commit(folder)
    assert all(np.array_equal(read(f"{out}/{name}"), A) for name in names)
    assert left_in(out) == names


def test_a_run_that_was_taken_for_dead_replaces_nothing(out):
    with pytest.raises(RuntimeError, match="taken over"), drafting(out, ["U.npy"], A) as opened:
        folder, [sink] = opened
        fill(sink, A)
        save(out, ["U.npy"], OLD)
        commit(folder)
    assert np.array_equal(read(f"{out}/U.npy"), OLD)
    assert left_in(out) == ["U.npy"]


def fail_to_commit(out, s3_proxy, at):
    """Returns the command that the error suggests."""
    with (
        pytest.raises(OSError, match="are kept") as failure,
        ExitStack() as outage,
        drafting(out, THREE, NEW) as (folder, sinks),
    ):
        for sink in sinks:
            fill(sink, NEW)
        outage.enter_context(cut_off(s3_proxy, at))
        commit(folder)
    return re.search("cumulon (commit .*)", str(failure.value))[1].split()


@pytest.mark.parametrize(
    "at", [lambda _: True, slow(lambda environ: "HTTP_X_AMZ_COPY_SOURCE" in environ)]
)
def test_the_work_of_a_failed_commit_is_kept_and_can_be_saved(at, out, s3_proxy, cli):
    command = fail_to_commit(out, s3_proxy, at)
    assert f"Saved {out}/V.zarr" in cli(*command).out
    assert (values_in(out), left_in(out)) == (dict.fromkeys(THREE, 2), THREE)
    assert "there is no draft" in cli(*command).err
    assert "is not a draft" in cli("commit", out).err
    assert left_in(out) == THREE


@pytest.mark.slow
def test_a_journal_whose_upload_has_expired_is_dropped_and_deletes_nothing(out, s3_proxy):
    save(out, THREE, OLD)
    fail_to_commit(out, s3_proxy, lambda environ: environ["REQUEST_METHOD"] == "DELETE")
    fsspec.filesystem("s3").clear_multipart_uploads(out.split("/")[2])
    with pytest.raises(OSError, match=r"draft of U\.npy has been removed"):
        cm.load(f"{out}/U.npy")
    assert assert_no_mix_and_a_clean_next_run(out) == 1


@pytest.mark.parametrize("store", ["s3", "memory"])
def test_the_queue_knows_a_committed_file_by_its_draft(store, out, tmp_path):
    url, drafted = out if store == "s3" else f"memory://{tmp_path.name}", {}
    with drafting(url, THREE[:2], A) as (folder, sinks):
        for sink in sinks:
            fill(sink, A)
        commit(
            folder, lambda d: drafted.update({n: drafted_version(f"{url}/{n}", d[n]) for n in d})
        )
    assert drafted == {name: uploaded_version(f"{url}/{name}") for name in THREE[:2]}
    for name, file in (("U.npy", "U.npy"), ("V.zarr", "V.zarr/c/0/0")):
        RemoteFolder(url).write(file, RemoteFolder(url).read(file)[::-1])
        assert uploaded_version(f"{url}/{name}") != drafted[name]


def test_a_result_is_never_another_runs_output(out):
    first, second = (cm.run(cm.Program(Y=array), out=out) for array in (OLD, NEW))
    assert np.array_equal(second["Y"].compute(), NEW)
    with pytest.raises(ValueError, match="has changed since this run"):
        first["Y"]


@pytest.mark.slow
@pytest.mark.parametrize("reach", ["straight", "relayed"])
def test_real_nodes_write_to_the_bucket(reach, out, s3_proxy, monkeypatch):
    monkeypatch.setattr(writing, "REGION_BYTES", 2**22)
    lazy = cm.random.normal(size=(1500, 1000), seed=1)
    expected = cm.run(cm.Program(Y=lazy), tile=500)["Y"]
    through_driver = []

    def write(sink, number, block, write=writing.Sink.write):
        through_driver.append(number)
        write(sink, number, block)

    with ExitStack() as stack:
        with monkeypatch.context() as patch:
            if reach == "relayed":
                # These nodes see another store, without the bucket.
                other = stack.enter_context(closing(proxy_module.S3Proxy(Response(status=403))))
                patch.setitem(os.environ, "AWS_ENDPOINT_URL", other.url)
                stack.enter_context(pytest.warns(RuntimeWarning, match="through this computer"))
            cluster = stack.enter_context(cm.LocalCluster(primary=2, transient=0))
        monkeypatch.setattr(writing.Sink, "write", write)
        for format in BY_REGIONS:
            s3_proxy.inject("slow down", key=f"Y.{format}", skip=12, times=2)
            cm.run(cm.Program(Y=lazy), cluster, tile=500, out=out, format=format)
            assert np.array_equal(read(f"{out}/Y.{format}"), expected)
    assert bool(through_driver) == (reach == "relayed")
    assert left_in(out) == sorted(f"Y.{format}" for format in BY_REGIONS)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("format", "shape", "dtype"),
    [*((each, (24_000, 1000), "f8") for each in BY_REGIONS), ("parquet", (2400, 20_000), "f4")],
)
def test_a_node_of_512_mib_writes_an_output_that_fills_its_store(format, shape, dtype, out):
    program = cm.Program(Y=cm.random.normal(size=shape, seed=0).astype(dtype))
    with cm.LocalCluster(memory_limit="512MiB") as cluster:
        result = cm.run(program, cluster, out=out, format=format)
        assert peak_resident_mib(cluster.nodes[0].pid) <= 512
    assert result.stats["hits"] == 0
    assert result.stats["bytes_through_driver"] < 10_000 < result.stats["bytes_to_store"]
