"""Reductions of some elements, running extremes, padding and look-ups."""

import numpy as np


def masked(name, kinds, **options):
    def case(d):
        X, function = d.matrix(kind=d.pick(*kinds)), getattr(np, name)
        masks = d.matrix(kind="bool"), d.pick(d.matrix(d.n, kind="bool"), d.array(d.m, 1) != 0)
        return [
            function(X, d.axis(), keepdims=d.pick(False, True), where=mask, **options)
            for mask in masks
        ]

    return case


def from_initial(d):
    X, counts = d.matrix(), d.matrix(kind="int")
    of_none = X[:0].max(0, initial=-1), counts[:, :0].min(initial=7)
    return *of_none, X.min(1, initial=X[0, 0]), counts.sum(initial=2.5), counts.max(0, initial=1)


def running(ufunc):
    return lambda d: [
        ufunc.accumulate(d.matrix(kind=kind), d.pick(0, 1)) for kind in ("gaps", "int", "bool")
    ]


def padded(d):
    modes = "edge", "reflect", "symmetric", "wrap"
    return [np.pad(d.numbers(), d.pick(2, (0, 19), [(9, 1), (0, 0)]), mode) for mode in modes]


def searched(d):
    ordered = np.sort(d.array(11, kind="gaps"))
    values = d.wrap(d.rng.choice([*ordered, 0.1, -9, 9, np.nan], (d.m, d.n)))
    return [np.searchsorted(d.wrap(ordered), values, side) for side in ("left", "right")]


CASES = {
    **{f"{n} where": masked(n, ["int", "gaps"], initial=2) for n in ("sum", "prod", "min", "max")},
    **{f"{n} where": masked(n, ["gaps"], initial=0.5) for n in ("nansum", "nanmin", "nanmax")},
    **{f"{n} where": masked(n, ["int", "single"]) for n in ("mean", "any", "all")},
    **{f"{n} where": masked(n, ["gaps"], ddof=1) for n in ("var", "nanstd")},
    "nanmean where": masked("nanmean", ["gaps"]),
    "max from initial": from_initial,
    "std from a mean": lambda d: (
        (X := d.matrix()).std(1, mean=X.mean(1, keepdims=True)),
        d.matrix(kind="int").var(0, mean=1),
    ),
    "maximum.accumulate": running(np.maximum),
    "minimum.accumulate": running(np.minimum),
    "logical_or.accumulate": lambda d: (
        np.logical_or.accumulate(d.numbers()),
        np.logical_and.accumulate(d.matrix(), 1),
    ),
    "logaddexp.reduce": lambda d: (
        np.logaddexp.reduce(1000 * d.numbers(), d.axis(), keepdims=d.pick(False, True)),
        np.logaddexp.reduce(np.log(abs(d.matrix(d.m, 2))), axis=1),
    ),
    "diff with ends": lambda d: (
        np.diff(d.numbers(), axis=d.pick(0, 1), prepend=0),
        np.diff(d.matrix(), 2, prepend=d.matrix(d.m, 2), append=1),
    ),
    "pad": lambda d: (
        np.pad(d.numbers(), [(1, 0), (2, 3)], constant_values=[(1, 2), (3, 4)]),
        np.pad(d.numbers(d.m), 2),
    ),
    "pad with copies": padded,
    "searchsorted": searched,
    "isin": lambda d: (
        np.isin(d.matrix(kind="int"), d.pick([0, 2.5, -1], [3], []), invert=d.pick(False, True)),
        np.isin(np.round(d.matrix(kind="gaps")), d.matrix(2, 3, kind="int")),
        np.isin(d.matrix(d.m, kind="int"), np.arange(99, -99, -2)),
    ),
}
