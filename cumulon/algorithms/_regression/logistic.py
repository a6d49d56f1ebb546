"""Logistic regression for two classes or more, by Newton's method with a line search."""

from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common import conjugate_gradients as cg
from cumulon.algorithms._common.arguments import (
    align_by_ids,
    boolean,
    choice,
    data_matrix,
    expected_iterations,
    iteration_limit,
    non_negative,
    vector,
)
from cumulon.algorithms._common.fitted import Fitted, new_rows
from cumulon.algorithms._common.guards import (
    MORE_ITERATIONS,
    require,
    require_converged,
    warn_if_positive,
)
from cumulon.algorithms._common.passes import is_narrow
from cumulon.algorithms._regression.logistic_solvers import (
    Problem,
    fit_by_products,
    fit_narrow,
    hessian_share,
    quasi_newton_passes,
)
from cumulon.algorithms._regression.logistic_targets import find_classes, numbered, sample_weights
from cumulon.algorithms._regression.multinomial import fit_multinomial
from cumulon.language.building import with_labels
from cumulon.language.id_matrix import IdMatrix
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.sources import arange, full
from cumulon.language.ufuncs import exp, isfinite, log, logaddexp
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.ids import ArrayIds

MAX_ITER, EXPECTED_ITER = 1000, 10
MAX_ITER_WITHOUT_TOL = 100
SOLVERS = "auto", "newton-cholesky", "newton-cg"


class _Fields(NamedTuple):
    coef: Matrix
    intercept: Matrix
    classes: Any
    n_iter: Matrix
    converged: Matrix


class LogisticResult(Fitted, _Fields):
    """The lazy result of `logistic_regression`.

    Attributes
    ----------
    coef, intercept : Matrix
        A row of weights and an offset for each class; for two classes, only for the last.
    classes : Matrix
        The labels, in ascending order. Labels of text are a NumPy array.
    n_iter, converged : Matrix
        The number of iterations, and whether they met the tolerance.

    Examples
    --------
    >>> cm.algorithms.logistic_regression(np.eye(2), [7, 3]).classes.compute()
    array([3, 7])
    """

    def decision_function(self, X: Any) -> Matrix:
        """For each row of X, the log-odds of the last of two classes, or else each class's score.

        Examples
        --------
        >>> cm.algorithms.logistic_regression(np.eye(3), [4, 5, 6]).decision_function([[1, 0, 0]])
        cumulon.Matrix(shape=(1, 3), dtype=float64)
        """
        coef, intercept = self._lazy("coef"), self._lazy("intercept")
        if len(coef) == 1:
            coef = coef[0]
        return new_rows("X", X, coef) @ coef.T + intercept

    def predict(self, X: Any) -> Matrix | IdMatrix:
        """The likeliest class of each row of X.

        Examples
        --------
        >>> result = cm.algorithms.logistic_regression(np.eye(3), [4, 5, 6])
        >>> result.predict([[0, 0, 1], [1, 0, 0]]).compute()
        array([6, 4])
        """
        scores = self.decision_function(X)
        zero = require(full((), 0), isfinite(scores).all(), "X holds NaN or infinity")
        # A check runs only if the result depends on it.
        best = zero + (scores > 0 if scores.ndim == 1 else scores.argmax(axis=1))
        if self.classes.dtype.kind in "OU":
            return IdMatrix(best, ArrayIds(self.classes))
        return self._lazy("classes")[best]

    def predict_log_proba(self, X: Any) -> Matrix:
        """The logarithms of `predict_proba`, which do not underflow.

        Examples
        --------
        >>> result = cm.algorithms.logistic_regression([[-1], [1]], [0, 1])
        >>> result.predict_log_proba([[0]]).compute().round(3)
        array([[-0.693, -0.693]])
        """
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return -logaddexp(0, scores[:, None] * (1 - 2 * arange(2)).astype(scores.dtype))
        scores = scores - scores.max(axis=1, keepdims=True)
        return scores - log(exp(scores).sum(axis=1, keepdims=True))

    def predict_proba(self, X: Any) -> Matrix:
        """The probability of each class, in the order of `classes`, for each row of X.

        Examples
        --------
        >>> result = cm.algorithms.logistic_regression([[-1], [1]], [0, 1])
        >>> result.predict_proba([[0]]).compute().round(3)
        array([[0.5, 0.5]])
        """
        return exp(self.predict_log_proba(X))


def logistic_regression(
    X: Any,
    y: Any,
    *,
    classes: Any = None,
    sample_weight: Any = None,
    C: float = 1.0,
    fit_intercept: bool = True,
    tol: float = 1e-4,
    max_iter: int | None = None,
    solver: str = "auto",
    expected_iter: int | None = None,
) -> LogisticResult:
    """Minimise C * log loss + |coef|^2 / 2, as scikit-learn's `LogisticRegression` does.

    Parameters
    ----------
    X : array_like
        A sample in each row. It may be lazy or sparse.
    y : array_like
        The class of each sample: a number, or text if y is not lazy. With more than two classes,
        the model is multinomial.
    classes : int or array_like, optional
        The number of classes, or their labels. By default it counts them if y is in memory or
        small, and otherwise takes them to be two. The run fails if y has others.
    sample_weight : array_like, optional
        What each sample's loss is multiplied by; by default 1.
    C : float
        The inverse of the penalty's strength.
    fit_intercept : bool
        Whether to fit an offset, which is not penalised.
    tol : float
        The limit on a step's change to any log-odds, relative to one plus their size.
    max_iter : int, optional
        The run warns if this many Newton steps do not converge. By default it fails after 1,000.
    solver : {"auto", "newton-cholesky", "newton-cg"}
        Up to 1,024 features, "auto" saves on Hessians where that is cheaper: it samples rows for
        them, or first tries L-BFGS. Beyond, it uses conjugate gradients. So do more than two
        classes, for which "newton-cholesky" chooses a stronger preconditioner.
    expected_iter : int, optional
        The iterations that cost estimates assume; by default 10.

    Returns
    -------
    LogisticResult

    Examples
    --------
    >>> result = cm.algorithms.logistic_regression([[-2], [-1], [1], [2]], [0, 0, 1, 1])
    >>> result.coef.compute().round(2)
    array([[1.01]])
    """
    X, dtype = data_matrix("X", table := asarray(X))
    samples, features = X.shape
    y, classes, names = numbered(y, classes)
    labels = vector("y", align_by_ids(y, table, 0), samples)
    classes = find_classes(classes, labels, y)
    targets = labels == classes[1] if len(classes) == 2 else labels[:, None] == classes
    if sample_weight is not None:
        sample_weight = sample_weights(sample_weight, table, labels, classes)
    if not non_negative("C", C):
        raise BadValueError(f"{user_line()}: C must be above 0")
    penalty, tol = 1 / float(C), non_negative("tol", tol)
    max_iter, must_converge = iteration_limit(
        max_iter, MAX_ITER if tol else MAX_ITER_WITHOUT_TOL, tol
    )
    fit_intercept = boolean("fit_intercept", fit_intercept)
    if choice("solver", solver, *SOLVERS) == "auto" and not is_narrow(features):
        solver = "newton-cg"
    expected = expected_iterations(expected_iter, EXPECTED_ITER, max_iter)
    epsilon = float(np.finfo(dtype).eps)
    problem = Problem(
        targets, sample_weight, penalty, fit_intercept, epsilon, tol, max_iter, expected
    )

    by_passes = solver != "newton-cg" and is_narrow(features) and len(classes) == 2
    if len(classes) > 2:
        found, n_iter, converged = fit_multinomial(X, problem, solver != "newton-cg")
    elif by_passes:
        share = hessian_share(samples, features) if solver == "auto" else 1.0
        trial_passes = quasi_newton_passes(samples, features, share) if solver == "auto" else 0
        found, n_iter, converged = fit_narrow(table.drop_labels(), problem, share, trial_passes)
    else:
        found, n_iter, converged = fit_by_products(X, problem, solver != "newton-cg")
    if must_converge:
        advice = cg.ADVICE if solver == "newton-cg" else MORE_ITERATIONS
        found = require_converged(found, converged, "logistic_regression", advice)
    elif by_passes:
        # Its loop counts passes, and so never reaches a limit that would warn.
        warning = f"logistic_regression did not converge in {max_iter:,} iterations"
        *found, n_iter, converged = warn_if_positive(
            [*found, n_iter, converged], ~converged, 1, warning
        )
    coef, intercept = found if len(classes) > 2 else (found[0][None, :], found[1].reshape(1))
    coef = with_labels(coef, None, table.labels[1])
    classes = classes if names is None else names
    return LogisticResult(coef.astype(dtype), intercept.astype(dtype), classes, n_iter, converged)
