"""The programs on which the time model's constants, and the range of its error, were tuned."""

import cumulon as cm
from experiments._support.input_files import InputFiles


def multiplies(files: InputFiles) -> cm.Program:
    B, A = files.dense(files.rows(3072), 3072), files.dense(3072, 3072)
    return cm.Program(norms=cm.iterate(lambda B: B @ A / 1536, B, 3).state.sum(axis=0))


def range_finder(files: InputFiles) -> cm.Program:
    A, G = (
        files.dense(files.rows(6144), 6144),
        cm.random.normal(size=(384, files.rows(6144)), seed=0),
    )
    return cm.Program(Y=G @ cm.linalg.matrix_power(A @ A.T, 2) @ A)


def gnmf(files: InputFiles) -> cm.Program:
    V = files.sparse(rows := files.rows(120_000), 40_000, 80)
    W, H = files.dense(rows, 96), files.dense(96, 40_000)
    H = H * (W.T @ V) / (W.T @ W @ H)
    return cm.Program(W=W * (V @ H.T) / (W @ H @ H.T), H=H)


def power_iteration(files: InputFiles) -> cm.Program:
    A = files.dense(size := files.rows(4096), size)

    def step(x: cm.Matrix) -> cm.Matrix:
        return (y := A @ x) / cm.linalg.norm(y)

    return cm.Program(x=cm.iterate(step, cm.ones(size), 150).state)


def neural_network(files: InputFiles) -> cm.Program:
    hidden = files.dense(files.rows(100_000), 512, dtype="float32")
    weights = (files.dense(512, 512, dtype="float32") - 0.5) / 8
    hidden = cm.iterate(lambda H: cm.maximum(H @ weights, 0), hidden, 4).state
    return cm.Program(labels=hidden.argmax(axis=1))


def softmax_regression(files: InputFiles) -> cm.Program:
    X, Y = files.dense(rows := files.rows(120_000), 300), files.dense(rows, 10)

    def descend(W: cm.Matrix) -> cm.Matrix:
        odds = cm.exp((scores := X @ W) - scores.max(axis=1)[:, None])
        return W - X.T @ (odds / odds.sum(axis=1)[:, None] - Y) / rows

    return cm.Program(W=cm.iterate(descend, cm.zeros((300, 10)), 15).state)


def option_prices(files: InputFiles) -> cm.Program:
    shocks = cm.random.normal(size=(files.rows(300_000), 250), seed=1)
    prices = 100 * cm.exp(0.01 + 0.2 * shocks)
    return cm.Program(value=cm.where(prices > 105, prices - 105, 0).mean(axis=0))


def sinkhorn(files: InputFiles) -> cm.Program:
    def balance(K: cm.Matrix) -> cm.Matrix:
        K = K / K.sum(axis=1)[:, None]
        return K / K.sum(axis=0)

    K = cm.exp(-files.dense(files.rows(6000), 5000))
    return cm.Program(largest=cm.iterate(balance, K, 15).state.max(axis=1))


def least_squares(files: InputFiles) -> cm.Program:
    X, y = files.dense(rows := files.rows(200_000), 300), files.dense(rows)
    return cm.Program(w=cm.linalg.lstsq(X, y)[0])


def whitening(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(25_000), 1400)
    values, vectors = cm.linalg.eigh(X.T @ X)
    return cm.Program(lengths=cm.square(X @ (vectors / cm.sqrt(values))).sum(axis=1))


def label_propagation(files: InputFiles) -> cm.Program:
    S, seeds = files.sparse(size := files.rows(300_000), size, 20), files.dense(size, 8)
    return cm.Program(labels=cm.iterate(lambda Y: 0.09 * (S @ Y) + 0.1 * seeds, seeds, 15).state)


def sparse_descent(files: InputFiles) -> cm.Program:
    S, y = files.sparse(rows := files.rows(400_000), 100_000, 20), files.dense(rows)
    w = cm.iterate(lambda w: w - 1e-4 * (S.T @ (S @ w - y)), cm.zeros(100_000), 40).state
    return cm.Program(w=w)


def matrix_completion(files: InputFiles) -> cm.Program:
    R = files.sparse(rows := files.rows(60_000), 20_000, 40)
    V = files.dense(20, 20_000)

    def descend(U: cm.Matrix) -> cm.Matrix:
        return U - 1e-3 * ((R != 0) * (U @ V) - R) @ V.T

    return cm.Program(U=cm.iterate(descend, files.dense(rows, 20), 10).state)


def fourier_features(files: InputFiles) -> cm.Program:
    X, W = files.dense(files.rows(150_000), 40), cm.random.normal(size=(40, 600), seed=2)
    features = cm.cos(X @ W + files.dense(600))
    return cm.Program(kernel=features.T @ features)


def entropies(files: InputFiles) -> cm.Program:
    P, Q = files.dense(rows := files.rows(50_000), 1000), files.dense(rows, 1001)[:, :1000]
    mean = (P + Q) / 2
    divergence = P * cm.log(P / mean) + Q * cm.log(Q / mean)
    return cm.Program(rows=divergence.sum(axis=1), hellinger=((P**0.5 - Q**0.5) ** 2).sum())


def symmetrise(files: InputFiles) -> cm.Program:
    A = files.dense(size := files.rows(5000), size)
    smooth = cm.iterate(lambda B: cm.clip(0.5 * (B + B.T) + 0.1 * A, 0, 2), A, 12).state
    return cm.Program(norm=cm.linalg.norm(smooth))


def ridge(files: InputFiles) -> cm.Program:
    rows = files.rows(44_000)
    X, y = files.dense(rows, 2000), files.dense(rows)
    return cm.Program(w=cm.linalg.solve(X.T @ X + 0.1 * cm.eye(2000), X.T @ y))


def logistic_regression(files: InputFiles) -> cm.Program:
    rows = files.rows(200_000)
    X, y = files.dense(rows, 200), files.dense(rows) > 0.5

    def descend(w: cm.Matrix) -> cm.Matrix:
        return w - 0.01 / rows * (X.T @ (1 / (1 + cm.exp(-(X @ w))) - y))

    return cm.Program(w=cm.iterate(descend, cm.zeros(200), 50).state)


def k_means(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(300_000), 64)

    def move(centres: cm.Matrix) -> cm.Matrix:
        distances = (centres * centres).sum(axis=1) - 2 * X @ centres.T
        members = (distances.argmin(axis=1)[:, None] == cm.arange(32)).astype(float)
        return members.T @ X / cm.maximum(members.sum(axis=0), 1)[:, None]

    return cm.Program(centres=cm.iterate(move, X[:32], 18).state)


def pca(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(20_000), 2500)
    centred = X - X.mean(axis=0)
    axes = cm.random.normal(size=(2500, 60), seed=0)
    for _ in range(8):
        axes, _ = cm.linalg.qr(centred.T @ (centred @ axes))
    return cm.Program(axes=axes, scores=centred @ axes)


def pagerank(files: InputFiles) -> cm.Program:
    pages = files.rows(500_000)
    links = files.sparse(pages, pages, 12)
    weights = cm.maximum(links.sum(axis=1), 1e-9)

    def surf(ranks: cm.Matrix) -> cm.Matrix:
        return 0.15 / pages + 0.85 * (links.T @ (ranks / weights))

    return cm.Program(ranks=cm.iterate(surf, cm.full(pages, 1 / pages), 100).state)


def sparse_nmf(files: InputFiles) -> cm.Program:
    rows = files.rows(80_000)
    V = files.sparse(rows, 15_000, 50)

    def update(state: tuple[cm.Matrix, cm.Matrix]) -> tuple[cm.Matrix, cm.Matrix]:
        W, H = state
        W = W * (V @ H.T) / (W @ (H @ H.T) + 1e-9)
        return W, H * (W.T @ V) / (W.T @ W @ H + 1e-9)

    W, H = cm.iterate(update, (files.dense(rows, 32), files.dense(32, 15_000)), 18).state
    return cm.Program(W=W, H=H)


def transcendental(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(14_000), 4000)
    noisy = X + 0.1 * cm.random.normal(size=X.shape, seed=0)
    signal = cm.tanh(noisy) * cm.exp(-X * X) + cm.log1p(X) * cm.sin(3 * X) + cm.sqrt(X)
    return cm.Program(means=signal.mean(axis=1))


def column_statistics(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(280_000), 500)
    z = (X - X.mean(axis=0)) / X.std(axis=0)
    return cm.Program(
        least=X.min(axis=0),
        most=X.max(axis=0),
        skew=(z * z * z).mean(axis=0),
        outliers=(abs(z) > 1.5).sum(axis=0),
    )


def covariance(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(100_000), 1200)
    centred = X - X.mean(axis=0)
    return cm.Program(covariance=centred.T @ centred / (X.shape[0] - 1))


def pairwise_distances(files: InputFiles) -> cm.Program:
    X, Y = files.dense(files.rows(38_000), 128), files.dense(12_000, 128)
    squares = (X * X).sum(axis=1)[:, None] + (Y * Y).sum(axis=1) - 2 * X @ Y.T
    return cm.Program(nearest=cm.sqrt(cm.maximum(squares, 0)).min(axis=1))


TUNING = (
    *(ridge, logistic_regression, k_means, pca, pagerank, sparse_nmf, transcendental),
    *(column_statistics, covariance, pairwise_distances),
    *(multiplies, range_finder, gnmf, power_iteration, neural_network, softmax_regression),
    *(option_prices, sinkhorn, least_squares, whitening, label_propagation, sparse_descent),
    *(matrix_completion, fourier_features, entropies, symmetrise),
)
