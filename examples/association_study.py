"""Regresses a trait on each of many genetic variants, allowing for covariates.

`genotypes` has a row for each person, with NaN for a missing call. In `people`, the first column
is the trait and the others are the covariates.

    cumulon run examples/association_study.py --set genotypes=G.npy --set people=P.npy --out study
"""

import numpy as np
from scipy.special import stdtr

import cumulon as cm


def associations(G, y, covariates):
    G = np.where(np.isnan(G), np.nanmean(G, axis=0), G)
    Q, _ = np.linalg.qr(np.column_stack([np.ones_like(y), covariates]))
    G, y = G - Q @ (Q.T @ G), y - Q @ (Q.T @ y)
    squares, freedom = np.sum(G**2, axis=0), len(y) - Q.shape[1] - 1
    effects = y @ G / squares
    t = effects / np.sqrt((y @ y - effects**2 * squares) / freedom / squares)
    return effects, 2 * stdtr(freedom, -np.abs(t))


def program(genotypes: str, people: str, top: int = 10) -> cm.Program:
    table = cm.load(people)
    effects, p = associations(cm.load(genotypes), table[:, 0], table[:, 1:])
    return cm.Program(effects=effects, p_values=p, strongest=np.argsort(p)[:top])
