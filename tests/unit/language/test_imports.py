"""The public names load lazily, from the package's stub."""

import subprocess
import sys

from cumulon.runtime.backends.dask.software import write_archive


def test_cumulon_imports_from_the_zip_archive_that_cloud_nodes_get(tmp_path):
    write_archive(archive := tmp_path / "cumulon.zip")
    script = (
        f"import sys; sys.path.insert(0, {str(archive)!r})\n"
        "import cumulon.random\n"
        "from cumulon.linalg import norm\n"
        "print(cumulon.__file__, norm(cumulon.ones(4)).shape, cumulon.random.normal().shape)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path)
    assert printed.strip() == f"{archive / 'cumulon' / '__init__.py'} () ()"
