"""The operators that a graph from another process may name: all that the language builds."""

from cumulon.plans.ir.expression import Expression, Form, Operator
from cumulon.plans.ir.leaves import Arange, Eye, Full, Random
from cumulon.plans.operators.estimators import (
    clusters,
    curvature_passes,
    gram_fits,
    logistic_pass,
    logistic_step,
    moments,
    quasi_newton,
)
from cumulon.plans.operators.factorizations import (
    BandQ,
    BandR,
    Cholesky,
    Eigh,
    Eigvalsh,
    Inverse,
    LeastSquares,
    LogDet,
    Solve,
    Svd,
)
from cumulon.plans.operators.fitting import (
    CoordinateSweep,
    Guard,
    PairDistances,
    Shift,
    Sort,
)
from cumulon.plans.operators.gram_factors import (
    FinishAxes,
    FinishInverse,
    GradedSvd,
    SplitForAxes,
    SplitForSolving,
)
from cumulon.plans.operators.graphs import frontiers, independent_sets
from cumulon.plans.operators.graphs.semirings import SemiringProduct
from cumulon.plans.operators.indexed import checks, picks, reshapes, scans, scatters
from cumulon.plans.operators.iterations import LoopCounter, RandomInLoop, Window
from cumulon.plans.operators.loops import Loop, LoopResult, Tally, Variable
from cumulon.plans.operators.ordering.sorts import Sorted
from cumulon.plans.operators.ordering.top import Nearest
from cumulon.plans.operators.panels.elimination import Substitute
from cumulon.plans.operators.products import MatMul, Power
from cumulon.plans.operators.reductions import Fold, Locate
from cumulon.plans.operators.selections import Diagonal, Stack, Take
from cumulon.plans.operators.sparsify import Sparsify
from cumulon.plans.operators.tilewise import Cast, DiagonalProduct, IsEntry, Transpose, Ufunc

OPERATORS: dict[str, type[Operator]] = {
    kind.__name__: kind
    for kinds in (
        (Full, Eye, Arange, Random, RandomInLoop),
        (Ufunc, DiagonalProduct, Cast, IsEntry, Transpose),
        (MatMul, SemiringProduct, Power, Fold, Locate, Take, Stack, Diagonal),
        (Solve, Inverse, Cholesky, Eigh, Svd, BandR, BandQ, LeastSquares, Guard),
        (Eigvalsh, LogDet, Substitute),
        (SplitForSolving, SplitForAxes, FinishInverse, FinishAxes, GradedSvd),
        (picks.PickRows, picks.PickAlong, picks.PickElements, scatters.Scatter, reshapes.Reshape),
        (scans.SegmentTotals, scans.Scan, checks.Position, checks.Bin, checks.Unwrapped),
        (checks.Finite,),
        (frontiers.NextFrontier, frontiers.Settle, frontiers.StillRecent),
        (frontiers.LeastDistance, independent_sets.FirstInRank),
        (Sorted, Nearest, Sparsify),
        (Shift, Sort, PairDistances, CoordinateSweep),
        (moments.UsualShift, moments.ColumnMoments),
        (gram_fits.StartGramFit, gram_fits.GramPass, gram_fits.GramPassWithTargets),
        (gram_fits.AxesStep, gram_fits.RidgeStep),
        (logistic_step.StartLogistic, logistic_pass.LogisticPass, logistic_step.LogisticStep),
        (clusters.RowsAt, clusters.Distances, clusters.ClusterSums, clusters.NearestCentres),
        (clusters.ResidualSums, clusters.ClusterExtents, clusters.Refills, clusters.DrawRows),
        (curvature_passes.WeightedGram, curvature_passes.SoftmaxHessianTimes),
        (quasi_newton.QuasiNewtonStep, quasi_newton.SkipIfSolved),
        (Variable, Loop, Tally, LoopResult, LoopCounter, Window),
    )
    for kind in kinds
}
"""Stored graphs hold these classes' names and fields, so neither may change."""


def is_well_formed(op: Operator, inputs: tuple[Expression, ...], result: Form) -> bool:
    # A loop has no value, so only its results may read it.
    reads_loop = any(isinstance(expr.op, Loop) for expr in inputs)
    if len(inputs) not in op.operand_counts or reads_loop != isinstance(op, LoopResult):
        return False
    return op.admits(inputs, result)
