"""Newton's method for logistic regression with more than two classes.

The Hessian has a block for each pair of classes, so it is never formed: conjugate gradients only
multiply by it. It is near the Kronecker product of the classes' curvature and the columns' Gram
matrix, and the unknowns are in a basis in which that product is almost diagonal. Adding one number
to all of a sample's scores changes nothing, so the basis leaves that direction out.
"""

from collections.abc import Callable
from typing import NamedTuple

from cumulon.algorithms._common import conjugate_gradients as cg
from cumulon.algorithms._common.centring import EPSILON
from cumulon.algorithms._common.gram import gram_matrix, inverse_root
from cumulon.algorithms._common.passes import call, is_narrow
from cumulon.algorithms._regression.logistic_solvers import Design, Problem, rough_newton_move
from cumulon.language.functions import concat, diag, where
from cumulon.language.linalg import eigh
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import arange, eye, full, zeros
from cumulon.language.ufuncs import exp, expm1, log, log1p, maximum, sqrt
from cumulon.plans.operators.estimators.curvature_passes import SoftmaxHessianTimes, WeightedGram
from cumulon.plans.operators.estimators.logistic_pass import SAFE_CHANGE
from cumulon.plans.operators.estimators.logistic_step import SUFFICIENT_DECREASE
from cumulon.plans.operators.gram_factors import squared_rounding

MAX_HALVINGS = 200


class _Fit(NamedTuple):
    weights: Matrix
    """A column for each class."""
    intercepts: Matrix
    scores: Matrix
    """Less the score of each sample's own class, so that a sure sample keeps its tiny loss."""
    was_optimal: Matrix
    was_solved: Matrix


class _Columns(NamedTuple):
    """The basis of the features, and what the Hessian is like in it. All are column vectors."""

    to_weights: Callable[[Matrix], Matrix]
    transposed: Callable[[Matrix], Matrix]
    curvature: Matrix
    """For each unit of the classes' curvature. It is 0 for a direction that is left out."""
    penalty: Matrix
    rounding: Matrix


def fit_multinomial(X: Matrix, problem: Problem, factorises: bool) -> Iterated:
    """The state is the weights, with a row for each class, and the intercepts."""
    is_own, penalty, features = problem.targets, problem.penalty, X.shape[1]
    design, contrasts = Design.of(X, problem), _contrasts(is_own.shape[1])
    shifted, weighted = design.data.shifted, problem.weighted
    in_passes = is_narrow(features) and is_narrow(len(contrasts))

    def totals(by_sample: Matrix) -> tuple[Matrix, Matrix]:
        return shifted.T @ by_sample, by_sample.sum(axis=0, keepdims=True)

    def from_own(scores: Matrix) -> Matrix:
        return scores - where(is_own, scores, 0).sum(axis=1, keepdims=True)

    def step(old: _Fit) -> _Fit:
        losses = _losses(old.scores, is_own)
        objective = weighted(losses).sum() + penalty * (old.weights**2).sum() / 2
        chances = exp(old.scores - losses)
        masses, misses = weighted(chances), where(is_own, 0, chances)
        missed = misses.sum(axis=1, keepdims=True)
        curvatures = (masses * where(is_own, missed, 1 - chances)).sum(axis=1)
        bends, directions = _class_curvature(masses.T @ chances, contrasts)
        centre = zeros(features)
        if problem.fit_intercept:
            centre = (curvatures @ shifted) / curvatures.sum()
        if factorises:
            columns = _whitened(design, centre, curvatures / len(bends), bends.mean(), problem)
        else:
            columns = _scaled(design, penalty)

        def expanded(V: Matrix) -> tuple[Matrix, Matrix]:
            weights = columns.to_weights(V[:-1]) @ directions.T
            return weights, directions @ V[-1] - centre @ weights

        def pulled_back(products: Matrix, sums: Matrix, pull: Matrix | None) -> Matrix:
            by_feature = products - centre[:, None] * sums
            by_feature = by_feature if pull is None else by_feature + penalty * pull
            return concat([columns.transposed(by_feature), sums]) @ directions

        def hessian_times(V: Matrix) -> Matrix:
            weights, intercepts = expanded(V)
            pull = weights if factorises else None
            if in_passes:
                move = concat([weights, intercepts[None, :]])
                both = call(SoftmaxHessianTimes(), shifted, chances, masses, is_own, move)
                return pulled_back(both[:-1], both[-1:], pull)
            # The compiler reorders no product across an element-wise step.
            change = from_own(shifted @ +weights + intercepts)
            bent = masses * (change - (chances * change).sum(axis=1, keepdims=True))
            return pulled_back(*totals(bent), pull)

        descent = pulled_back(*totals(weighted(where(is_own, missed, -chances))), -old.weights)
        diagonal = where(columns.curvature > 0, columns.curvature * bends + columns.penalty, 0)
        diagonal = concat([diagonal, bends[None, :] * float(problem.fit_intercept)])
        # In the whitened basis the penalty is not diagonal, so it is part of the product. The
        # intercepts have none, but the bound on a solve's error divides by it.
        penalties = zeros((features, len(bends))) + (0 if factorises else penalty)
        system = cg.System(
            hessian_times,
            concat([penalties, EPSILON * bends[None, :]]),
            where(diagonal > 0, 1 / diagonal, 0),
            concat([columns.rounding, zeros((1, 1))]) * bends,
            Matrix.sum,
        )
        solution, is_exact, is_solved = rough_newton_move(
            system, descent, objective, problem.tol, design.noise, not factorises
        )
        move, shift = expanded(solution)
        change = problem.where_counted(from_own(shifted @ +move + shift))
        decrement = (descent * solution).sum()
        length = _step_length(old, move, change, decrement, losses, problem)
        is_small = (abs(change) <= problem.tol * (1 + abs(old.scores))).all()
        is_small &= penalty * (move**2).sum() <= problem.tol**2 * objective
        # With hardly a penalty, a class that stands apart could move away long after that counts.
        is_rounding = decrement <= min(EPSILON, problem.tol**2) * objective
        return _Fit(
            old.weights + length * move,
            old.intercepts + length * shift,
            old.scores + length * change,
            is_exact & (is_small | is_rounding),
            is_solved,
        )

    priors = zeros(len(contrasts))
    if problem.fit_intercept:
        priors = log(weighted(is_own).sum(axis=0))
    start = zeros((features, len(contrasts))), priors, from_own(priors[None, :])
    fit, n_iter, converged = iterate(
        step,
        _Fit(*start, full((), False), full((), True)),
        problem.max_iter,
        lambda _, new: new.was_optimal | ~new.was_solved,
        problem.expected_iter,
    )
    intercepts = fit.intercepts - design.data.shift @ fit.weights
    found = fit.weights.T, intercepts - intercepts.mean()
    return Iterated(found, n_iter, converged & fit.was_solved)


def _losses(scores: Matrix, is_own: Matrix) -> Matrix:
    """A column with the log of each row's sum of exponentials, whose own score is 0."""
    top = scores.max(axis=1, keepdims=True)
    others = where(is_own, 0, exp(scores - top)).sum(axis=1, keepdims=True)
    return top + log1p(expm1(-top) + others)


def _contrasts(classes: int) -> Matrix:
    """Orthonormal columns that each add up to 0 (Helmert's)."""
    row, column = arange(classes)[:, None], arange(1.0, classes)
    return where(row == column, -column, row < column) / sqrt(column * (column + 1))


def _class_curvature(overlaps: Matrix, contrasts: Matrix) -> tuple[Matrix, Matrix]:
    """The eigenvalues and eigenvectors of the intercepts' Hessian."""
    # Its diagonal would cancel if the classes are far apart, but each row adds up to 0.
    between = where(eye(len(overlaps)), 0, overlaps)
    hessian = diag(between.sum(axis=1)) - between
    bends, vectors = eigh(contrasts.T @ hessian @ contrasts)
    return maximum(bends, EPSILON * bends[-1]), contrasts @ vectors


def _scaled(design: Design, penalty: float) -> _Columns:
    samples, varies = len(design.data.shifted), design.squares > design.rounding
    curvature = where(varies, design.squares / samples, 0)[:, None]
    rounding = design.rounding[:, None] / samples
    return _Columns(lambda V: V, lambda V: V, curvature, full((1, 1), penalty), rounding)


def _whitened(
    design: Design, centre: Matrix, curvatures: Matrix, total: Matrix, problem: Problem
) -> _Columns:
    """By the Cholesky factor of a typical class's Hessian. `curvatures` add up to `total`."""
    A = design.data.shifted - centre if problem.fit_intercept else design.data.shifted

    def hessian(*right: Matrix) -> Matrix:
        """Itself, or its product with one matrix."""
        if is_narrow(len(centre)):
            return call(WeightedGram(), design.data.shifted, curvatures[:, None], centre, *right)
        return A.T @ (curvatures[:, None] * (A @ right[0] if right else A))

    gram = gram_matrix(hessian())
    rounding = squared_rounding(diag(gram), design.data.centre, total, problem.epsilon)
    root = inverse_root(gram, hessian, problem.penalty, rounding)
    lengths = (root**2).sum(axis=0)[:, None]
    penalty = problem.penalty * lengths
    curvature = where(lengths > 0, maximum(1 - penalty, EPSILON) / total, 0)
    rounding = (rounding @ root**2)[:, None] / total
    return _Columns(lambda V: root @ V, lambda V: root.T @ V, curvature, penalty, rounding)


def _step_length(
    old: _Fit, move: Matrix, change: Matrix, decrement: Matrix, losses: Matrix, problem: Problem
) -> Matrix:
    """The longest of 1 and its halvings that lowers the objective enough, by Armijo's rule."""
    largest, along, square = abs(change).max(), (old.weights * move).sum(), (move**2).sum()

    def helps(_: Matrix, length: Matrix) -> Matrix:
        after = _losses(old.scores + length * change, problem.targets)
        growth = problem.weighted(after - losses).sum()
        growth += problem.penalty * length * (along + length / 2 * square)
        is_safe = length * largest <= SAFE_CHANGE
        return is_safe | (growth <= -SUFFICIENT_DECREASE * length * decrement)

    length: Matrix = iterate(lambda each: each / 2, full((), 2.0), MAX_HALVINGS, helps, 1).state
    return length
