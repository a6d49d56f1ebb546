"""The public names load lazily, from the package's stub."""

import subprocess
import sys

import pytest

import cumulon as cm
from cumulon.runtime.backends.dask.software import write_archive
from tests.support.marks import slow_except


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


@pytest.mark.parametrize("name", slow_except(cm.__all__, "linalg", "random"))
def test_each_name_can_be_the_first_to_be_used(name):
    script = f"import sys, cumulon; assert 'numpy' not in sys.modules; cumulon.{name}"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
