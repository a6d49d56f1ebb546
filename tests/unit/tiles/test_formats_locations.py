import base64
import os
import re
import shutil
import subprocess
import sys
import threading
import traceback
from email.utils import parsedate_to_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import zarr

import cumulon as cm
from tests.unit.tiles.loading import assert_holds, load_quietly, read_tiles, saved, source_of

A = np.arange(1.0, 36).reshape(5, 7)
NAMES = ["a.npy", "a.npz", "a.mtx", "a.csv", "a.csv.gz", "a.parquet", "a.zarr"]
SECRET = "dummy-secret"
BASIC = "Basic " + base64.b64encode(f"ann:{SECRET}".encode()).decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    np.save(folder / "a.npy", A)
    np.savez(folder / "a.npz", A)
    scipy.io.mmwrite(folder / "a.mtx", A)
    for name in ("a.csv", "a.csv.gz"):
        np.savetxt(folder / name, A, delimiter=",")
    pd.DataFrame(A).to_parquet(folder / "a.parquet")
    zarr.create_array(folder / "a.zarr", data=A, chunks=(2, 4))
    return folder


@pytest.fixture(scope="module")
def host(folder):
    """A loopback server of `folder` that serves ranges, to those who know the secret."""

    busy_answers = count()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, _, query = self.path[1:].partition("?")
            if self.headers["Authorization"] != BASIC and query != f"sig={SECRET}":
                return self.send_error(403)
            if not (folder / name).is_file():
                return self.send_error(404)
            if name.startswith("busy") and next(busy_answers) % 2 == 0:
                return self.send_error(503)
            since = self.headers["If-Unmodified-Since"]
            if (
                since
                and int((folder / name).stat().st_mtime) > parsedate_to_datetime(since).timestamp()
            ):
                return self.send_error(412)
            content = (folder / name).read_bytes()
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                content = content[int(wanted[1]) : int(wanted[2]) + 1]
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", NAMES)
def test_every_format_by_url(name, folder):
    memory = fsspec.filesystem("memory")
    memory.put(str(folder / name), f"/cumulon-test/{name}", recursive=True)
    try:
        for url in (f"memory://cumulon-test/{name}", (folder / name).as_uri()):
            assert_holds(load_quietly(url), A)
    finally:
        memory.rm("/cumulon-test", recursive=True)


@pytest.mark.parametrize("name", NAMES)
def test_http_with_credentials_that_never_show(name, host):
    matrices = [
        cm.load(f"http://ann:{SECRET}@{host}/{name}"),
        cm.load(f"http://{host}/{name}", storage_options={"headers": {"Authorization": BASIC}}),
    ]
    if name != "a.zarr":
        matrices.append(cm.load(f"http://{host}/{name}?sig={SECRET}"))
    for matrix in matrices:
        assert_holds(matrix, A, tile=4)
        assert matrix.node.op.name == name
        shown = f"{matrix!r} {matrix.node!r} {source_of(matrix)!r}"
        assert SECRET not in shown
        assert BASIC not in shown


def test_a_busy_web_server_is_asked_again(folder, host, monkeypatch):
    monkeypatch.setattr("cumulon.tiles.io.remote.metered.pause_seconds", lambda _: 0)
    np.save(folder / "busy.npy", A)
    assert_holds(cm.load(f"http://ann:{SECRET}@{host}/busy.npy"), A)


def test_a_zarr_chunk_on_a_web_server_must_be_older_than_its_loading(folder, host):
    shutil.copytree(folder / "a.zarr", folder / "b.zarr")
    matrix = cm.load(f"http://ann:{SECRET}@{host}/b.zarr")
    os.utime(folder / "b.zarr/c/1/1", (4e9, 4e9))
    with pytest.raises(ValueError, match="has changed"):
        read_tiles(matrix)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("http://ann:{secret}@{host}/none.npy", {}),
        ("http://ann:{secret}@{host}/none.zarr", {}),
        ("http://bob:{secret}@{host}/a.npy", {}),
        ("http://ann:{secret}@{host}/a.npy", {"format": "csv"}),
        ("http://ann:{secret}@{host}/a.npy", {"header": True}),
        ("http://{host}/a.npy?wrong={secret}", {}),
        ("http://{host}/a.npy?{secret}", {}),
        ("http://{host}/a.npy", {"storage_options": {"headers": {"X-Key": SECRET}}}),
        ("http://{host}/a.npy", {"storage_options": SECRET}),
        ("unknown://ann:{secret}@{host}/a.npy", {}),
        ("unknown://ann:a/{secret}@{host}/a.npy", {}),
    ],
)
def test_errors_give_no_credential_away(url, options, host):
    with pytest.raises(cm.CumulonError) as raised:
        cm.load(url.format(secret=SECRET, host=host), **options)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_folders_and_globs_stack_in_natural_order(tmp_path):
    np.save(tmp_path / "a10.npy", A[3:])
    np.save(tmp_path / "a2.npy", A[1:3].astype(np.int8))
    np.save(tmp_path / "a1.npy", A[0])
    saved(tmp_path, "", "_SUCCESS")
    for path in (tmp_path, tmp_path / "a*.npy", tmp_path / "*", f"{tmp_path.as_uri()}/*.npy"):
        assert_holds(load_quietly(path), A, tile=2)
    for name in ("README.txt", "Thumbs.db", "desktop.ini"):
        saved(tmp_path, "about", name)
    assert_holds(load_quietly(tmp_path), A)
    saved(tmp_path, "rows", "a3.npy.bz2")
    with pytest.raises(ValueError, match=r"also has 'a3\.npy\.bz2'.*glob"):
        cm.load(tmp_path)
    saved(tmp_path, "1,2", "b.csv")
    with pytest.raises(ValueError, match=r"formats 'csv', 'npy'; .*glob"):
        cm.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="no matrix file matches"):
        cm.load(tmp_path / "*.mtx")


def test_a_name_may_look_like_a_glob_or_be_a_link(tmp_path):
    np.save(tmp_path / "a[1].npy", A)
    assert_holds(cm.load(tmp_path / "a[1].npy"), A)
    (tmp_path / "b.npy").symlink_to(tmp_path / "a[1].npy")
    assert_holds(cm.load(tmp_path / "b.npy"), A)
    assert_holds(cm.load(tmp_path), np.vstack([A, A]))


def test_sparse_files_stack(tmp_path):
    for number, rows in enumerate((A[:2], A[2:])):
        scipy.sparse.save_npz(tmp_path / f"{number}.npz", scipy.sparse.csr_array(rows))
    matrix = cm.load(tmp_path)
    assert_holds(matrix, A)
    assert source_of(matrix).density == 1


def test_stacked_tables_must_have_the_same_columns(tmp_path):
    for number, text in enumerate(["a,b\n1,2\n", "", "a,b\n", "b,a\n4,3\n"]):
        saved(tmp_path, text, f"{number}.csv")
    with pytest.raises(ValueError, match=r"3\.csv.*'b' in the place of 'a'"):
        cm.load(tmp_path)
    assert read_tiles(cm.load(tmp_path, columns=["a", "b"])).tolist() == [[1, 2], [3, 4]]
    saved(tmp_path, "1,2,3\n", "3.csv")
    with pytest.raises(ValueError, match=r"3\.csv, of 3 columns"):
        cm.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.npy", {"header": False}, "header= does not apply.*takes no options"),
        ("a.parquet", {"delimiter": ","}, "delimiter= does not apply.*takes columns="),
        ("a.csv", {"relabel": True}, "relabel= does not apply"),
        ("a.zarr", {"array": "x"}, "array= does not apply"),
        ("a.npy", {"storage_options": {"anon": True}}, "applies to URLs"),
        ("a.npy", {"format": "xlsx"}, "unknown format 'xlsx'"),
        ("a.npy", {"format": "zarr"}, "not a Zarr array"),
        ("a.csv", {"header": 0}, "header must be True or False"),
        ("a.csv", {"delimiter": ", "}, "one separating character"),
        ("a.csv", {"decimal": ";"}, "decimal must be"),
        ("a.csv", {"columns": [1.5]}, "names or positions"),
        ("a.csv", {"columns": []}, "picks no column"),
        ("a.csv", {"encoding": "hex"}, "unknown encoding"),
    ],
)
def test_wrong_options(name, options, cause, folder):
    with pytest.raises(cm.CumulonError, match=cause):
        cm.load(folder / name, **options)


def test_worker_processes_read_the_files(folder):
    total = sum(cm.load(folder / name) for name in NAMES)
    with cm.LocalCluster(primary=1, transient=0) as cluster:
        assert np.array_equal(total.compute(cluster=cluster, tile=4), len(NAMES) * A)


def test_importing_cumulon_loads_no_file_library():
    script = "import sys, cumulon, cumulon.tiles.formats.writing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"fsspec", "pyarrow", "scipy", "zarr"} & set(loaded)
