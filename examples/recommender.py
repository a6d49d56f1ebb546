"""Factorises a table of ratings, fitting only those that were given.

The file has a row (user, item, rating) for each. A predicted rating is `users[u] @ items[i]`,
where u and i are places among the sorted ids: in `ratings.row_labels` and `ratings.column_labels`.

    cumulon run examples/recommender.py --set path=ratings.csv --transient 2 --out factors
"""

import cumulon as cm


def program(path: str, rank: int = 16, iterations: int = 50) -> cm.Program:
    ratings = cm.load(path, "triplets", relabel=True, duplicates="last")
    is_rated = ratings != 0
    fit = cm.algorithms.nmf(
        ratings, rank, mask=is_rated, max_iter=iterations, tol=0, random_state=0
    )
    # The product is computed only where there is a rating.
    errors = is_rated * (ratings - fit.W @ fit.H)
    rmse = cm.sqrt((errors**2).sum() / is_rated.sum())
    return cm.Program(users=fit.W, items=fit.H.T, rmse=rmse)
