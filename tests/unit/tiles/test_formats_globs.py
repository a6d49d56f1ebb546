"""A glob reads each file that its user means, once."""

import numpy as np
import pytest

import cumulon as cm
from tests.unit.tiles.loading import assert_holds, saved

ROWS = np.array([[1.0, 2], [3, 4]])


@pytest.fixture
def data(tmp_path):
    data = tmp_path / "_mine" / "data"
    saved(data, "a,b\n1,2\n", "2023/a.csv")
    saved(data, "a,b\n3,4\n", "2024/a.csv")
    return data


@pytest.mark.parametrize("pattern", ["**", "**/*", "*", "*/*", "**/*.csv", "*/a.csv"])
def test_no_file_is_read_twice_or_from_a_hidden_folder(data, pattern):
    saved(data, "a,b\n5,6\n", ".ipynb_checkpoints/a.csv")
    saved(data, "a,b\n5,6\n", "2024/_temporary/0/a.csv")
    assert_holds(cm.load(data / pattern), ROWS)


@pytest.mark.parametrize("pattern", ["_old/*.csv", "_o*/a.csv"])
def test_a_hidden_folder_is_read_if_the_glob_names_it(data, pattern):
    saved(data, "a,b\n5,6\n", "_old/a.csv")
    assert_holds(cm.load(data / pattern), [[5, 6]])


@pytest.mark.parametrize("is_local", [True, False])
def test_a_parquet_folder_and_its_parts_count_once(is_local, tmp_path):
    out = tmp_path if is_local else f"memory://{tmp_path.name}"
    cm.run(cm.Program(Z=ROWS), out=out, format="parquet")
    assert_holds(cm.load(f"{out}/**/*.parquet"), ROWS)


@pytest.mark.parametrize("pattern", ["*/a.csv", "**/*.csv"])
def test_a_wildcard_enters_a_link_to_a_folder(data, pattern, tmp_path):
    (data / "2024").rename(tmp_path / "other disk")
    (data / "2024").symlink_to(tmp_path / "other disk")
    (data / "first").symlink_to("2023")
    (data / "2023" / "up").symlink_to(data)
    assert_holds(cm.load(data / pattern), ROWS)


@pytest.mark.parametrize("folder", ["a::b", "why?k=3"])
def test_a_local_folder_may_have_the_marks_of_a_url_in_its_name(folder, tmp_path):
    assert_holds(cm.run(cm.Program(Z=ROWS), out=tmp_path / folder)["Z"], ROWS)
