import operator
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import cumulon as cm
from tests.support.helpers import assert_close


def test_shape_errors_name_the_users_line_and_both_shapes():
    line = sys._getframe().f_lineno + 2
    with pytest.raises(ValueError, match=rf"test_matrix.py:{line}: .*\(4, 1\) by \(3, 2\)"):
        cm.ones((4, 1)) @ cm.ones((3, 2))
    with pytest.raises(cm.CumulonError, match=rf"test_matrix.py:{line + 2}: .*4, 3.* and .*4, 2"):
        np.ones((4, 3)) + cm.ones((4, 2))
    with pytest.raises(np.linalg.LinAlgError, match="square"):
        cm.linalg.matrix_power(cm.ones((4, 3)), 2)


DTYPES = [bool, np.uint8, np.int32, np.int64, np.float32, np.float64]
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "eq", "and_"]


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("dtype", DTYPES)
def test_operators_have_numpys_values_dtypes_and_errors(name, dtype):
    apply = getattr(operator, name)
    a = (np.arange(9).reshape(3, 3) % 4 + 1).astype(dtype)
    others = [3, 0.5, True, 300, np.float32(2), np.int8(2), a.T, a[0].astype(np.float32), [1, 2, 3]]
    pairs = []
    for other in others[6 * (name == "matmul") :]:
        for order in (1, -1):
            try:
                with np.errstate(all="ignore"):
                    expected = apply(*(a, other)[::order])
            except (TypeError, ValueError, OverflowError) as error:
                built_in = next(
                    t for t in (TypeError, ValueError, OverflowError) if isinstance(error, t)
                )
                with pytest.raises(built_in) as caught:
                    apply(*(cm.asarray(a), other)[::order])
                assert isinstance(caught.value, cm.CumulonError)
                continue
            lazy = apply(*(cm.asarray(a), other)[::order])
            assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind in "iu" and name in ("sub", "pow"):
                true = apply(*(a.astype(object), np.asarray(other).astype(object))[::order])
                if (true != expected).any():
                    continue
            pairs.append((lazy, expected))
    for found, (_, expected) in zip(cm.compute(*(p[0] for p in pairs), tile=2), pairs, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((3, 5), (5,)),
        ((0, 5), (5, 3)),
        ((3, 0), (0, 2)),
        ((1, 1), (1,)),
    ],
)
def test_products_of_vectors_and_empty_matrices(left, right):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=left), rng.normal(size=right)
    for tile in (None, 2):
        assert_close((cm.asarray(a) @ cm.asarray(b)).compute(tile=tile), a @ b)


@pytest.mark.parametrize("tile", [1, 3])
def test_nan_spreads_as_in_numpy(tile):
    assert_close((cm.eye(2) @ [[1, np.nan], [2, 3]]).compute(tile=tile), [[1, np.nan], [2, np.nan]])


def test_five_thousand_additions_compile_explain_price_and_run():
    x = cm.zeros((2, 2))
    for _ in range(5000):
        x = x + cm.ones((2, 2))
    program = cm.Program(x=x)
    assert "(2, 2)" in repr(x)
    assert "1 job," in cm.explain(program)
    advice = cm.optimize(
        program, machine="c1.medium", market="ec2-2014", primary=1, max_transient=1
    )
    assert advice.baseline.cost > 0
    assert x.compute().tolist() == [[5000, 5000], [5000, 5000]]


def test_a_graph_is_never_walked_as_a_tree():
    y = cm.ones((2, 2))
    for _ in range(60):
        y = (y + y) / 2
    assert "1 job," in cm.explain(cm.Program(y=y))
    assert y.compute().tolist() == [[1, 1], [1, 1]]


def test_asarray_takes_a_copy_of_lists_arrays_and_sparse_matrices():
    a = np.arange(6).reshape(2, 3)
    lazy = [
        cm.asarray(data) for data in (a, a.tolist(), a.astype(">i8"), scipy.sparse.coo_array(a))
    ]
    expected = a.copy()
    a[:] = 0
    for matrix in lazy:
        assert_close(np.asarray(matrix), expected)


@pytest.mark.parametrize(
    ("mistake", "built_in", "message"),
    [
        (lambda: bool(cm.placeholder(1)), TypeError, "cm.where"),
        (lambda: cm.asarray([1j]), TypeError, "complex"),
        (lambda: cm.ones(2) * 1j, TypeError, "complex"),
        (lambda: cm.asarray(["a"]), TypeError, "str"),
        (lambda: cm.asarray([[1], [1, 2]]), ValueError, "inhomogeneous"),
        (lambda: cm.asarray(np.ma.array([1, 2], mask=[0, 1])), TypeError, "masked"),
        (lambda: cm.ones((2, 2, 2)), ValueError, "3 dimensions"),
        (lambda: cm.ones((2, -1)), ValueError, "at least 0"),
        (lambda: cm.ones(2.5), TypeError, "whole number"),
        (lambda: cm.ones(2, "nonsense"), TypeError, "nonsense"),
        (lambda: cm.ones(2) @ 2, ValueError, "no scalar"),
        (lambda: np.hypot.reduce(cm.placeholder(2)), TypeError, "hypot.reduce"),
        (lambda: cm.placeholder(3, density=2), ValueError, "density"),
        (lambda: cm.random.normal(0, -1, 3), ValueError, "scale"),
        (lambda: cm.linalg.matrix_power(cm.eye(2), 1.5), TypeError, "exponent"),
        (lambda: cm.ones(3)[3], IndexError, "out of bounds"),
        (lambda: cm.ones(3)[[0, -4]], IndexError, "-4 is out of bounds"),
        (lambda: cm.ones(3)[0, 0], IndexError, "too many"),
        (lambda: cm.ones(3)[1.0], IndexError, "an index is"),
        (lambda: cm.eye(3)["price"], IndexError, "not by a name such as 'price'. To choose"),
        (lambda: cm.eye(3)[:, ["area", "age"]], IndexError, "not by a name such as 'area'"),
        (lambda: cm.ones(3)[np.ones(2, bool)], IndexError, "has length 2"),
        (lambda: cm.ones(3)[cm.ones(3)], IndexError, "a lazy index is"),
        (lambda: cm.ones(3)[::0], ValueError, "zero"),
        (lambda: cm.eye(3)[[0, 1], [0, 1, 2]], IndexError, "do not broadcast"),
        (lambda: cm.eye(3)[None], IndexError, "3 dimensions"),
        (lambda: operator.setitem(cm.ones(3), 0, [1, 2]), ValueError, "cannot assign"),
        (lambda: cm.eye(10**5).ravel(), ValueError, "at most"),
        (lambda: cm.ones(3).reshape(2, -1), ValueError, "cannot reshape"),
        (lambda: cm.ones(3).sum(axis=1), np.exceptions.AxisError, "test_matrix.py.*axis 1"),
        (lambda: cm.ones((0, 3)).max(axis=0), ValueError, "zero-size"),
        (lambda: cm.concat([cm.eye(2), cm.eye(3)]), ValueError, r"\(2, 2\) and \(3, 3\)"),
        (lambda: cm.concat([]), ValueError, "at least one"),
        (lambda: cm.arange(0, 1, 0), ValueError, "step"),
        (lambda: f"{cm.ones(3):.2f}", TypeError, "one element"),
        (lambda: cm.asarray([cm.eye(2), cm.eye(2)]), ValueError, "3 dimensions"),
        (lambda: cm.concatenate([cm.ones(2)], dtype=int), TypeError, "float64 to int64"),
        (lambda: cm.ones(2).ravel("Z"), ValueError, "order"),
        (lambda: hash(cm.ones(2)), TypeError, "unhashable"),
        (lambda: scipy.sparse.eye_array(2) @ cm.placeholder(2), TypeError, "matrix.py.*asarray"),
        (lambda: cm.exp(1, 2), TypeError, "takes 1"),
        (lambda: cm.matmul(cm.eye(2), cm.eye(2), split=(3, 1, 1)), ValueError, "at most 2"),
        (lambda: cm.Program(cm.ones(1)), TypeError, "need names"),
        (lambda: cm.compute([[1], [1, 2]]), ValueError, "test_matrix.py"),
        (lambda: cm.Program(), ValueError, "needs an output"),
        (lambda: cm.Program(**{"../Y": cm.ones(1)}), ValueError, "identifier"),
        (lambda: cm.run(cm.ones(1)), TypeError, "cumulon.Program"),
        (lambda: cm.ones(1).compute(tile=0), ValueError, "tile must be at least 1"),
    ],
)
def test_a_mistake_is_a_cumulon_error_of_numpys_type(mistake, built_in, message):
    with pytest.raises(built_in, match=message) as caught:
        mistake()
    assert isinstance(caught.value, cm.CumulonError)


def test_importing_cumulon_loads_no_heavy_library_and_every_public_name_exists():
    script = "import sys, cumulon; print(*{'dask', 'matplotlib', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
    assert all(getattr(cm, name) is not None for name in cm.__all__)


@pytest.mark.parametrize("tile", [1, 2])
def test_max_spreads_nan_and_nanmax_skips_it_without_a_warning(tile):
    X = cm.asarray([[np.nan, np.nan, 5], [1, 7, np.nan], [2, 3, 4]])
    with warnings.catch_warnings(action="error"):
        largest, known = cm.compute(X.max(axis=1), cm.nanmax(X, axis=1), tile=tile)
    assert_close(largest, [np.nan, np.nan, 4])
    assert known.tolist() == [5, 7, 4]


@pytest.mark.parametrize(
    "arguments", [(5,), (0,), (7.0,), (3, -4, -2), (0.1, 2, 0.3), (1, 9, 2, "f4"), (9, 2, -1, "u1")]
)
def test_arange_is_numpys(arguments):
    assert_close(cm.arange(*arguments).compute(tile=2), np.arange(*arguments))


def test_vectors_reshape_and_rows_unpack():
    a = np.arange(6.0)
    for shape in [(-1, 1), (1, 6), (6,), -1]:
        assert_close(cm.asarray(a)[:, None].reshape(shape).compute(tile=4), a.reshape(shape))
    first, second = cm.asarray([[1, 2], [3, 4]])
    assert (len(first), (first + second)[..., 1].compute()) == (2, 6)


def test_tables_of_mixed_or_nullable_numbers_are_promoted_and_text_is_named():
    table = pd.DataFrame({"a": [1.5, 2], "b": [1, 2], "c": ["x", "y"]})
    expected = [[1.5, 1, 1, 0], [2, 2, 0, 1]]
    for each in (pd.get_dummies(table), pd.get_dummies(table).convert_dtypes()):
        assert_close(cm.asarray(each).compute(), expected)
    assert_close(cm.asarray(pd.Series([1, None], dtype="Int64")).compute(), [1, np.nan])
    assert isinstance(table[["a"]] + cm.ones((2, 1)), cm.Matrix)
    with pytest.raises(TypeError, match="column 'c'"):
        cm.asarray(table)


def test_an_update_in_place_keeps_the_dtype_or_is_refused_as_in_numpy():
    single, whole = cm.ones(3, "f4"), cm.ones(3, int)
    single += cm.ones(3)
    assert_close(single.compute(), np.full(3, 2, "f4"))
    with pytest.raises(TypeError, match="int64 into float64"):
        whole /= 2
    with pytest.raises(ValueError, match="shape"):
        single *= cm.eye(3)
