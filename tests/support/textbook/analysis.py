import numpy as np
from scipy.special import stdtr


def near_duplicates(E, threshold=0.9):
    unit = E / np.linalg.norm(E, axis=1, keepdims=True)
    similarity = unit @ unit.T
    first, second = np.nonzero(np.triu(similarity, k=1) > threshold)
    return first, second, similarity[first, second]


def genome_wide_regression(G, y, covariates):
    G = np.where(np.isnan(G), np.nanmean(G, axis=0), G)
    C = np.hstack([np.ones((len(y), 1)), covariates])
    projector = np.linalg.pinv(C)
    G, y = G - C @ (projector @ G), y - C @ (projector @ y)
    squares, freedom = (G**2).sum(axis=0), len(y) - C.shape[1] - 1
    beta = G.T @ y / squares
    t = beta / np.sqrt((y @ y - beta**2 * squares) / freedom / squares)
    p = 2 * stdtr(freedom, -np.abs(t))
    return beta, np.argsort(p)[:3], np.median(t**2) / 0.4549


def principal_components(X):
    values, vectors = np.linalg.eigh(np.cov(X, rowvar=False))
    order = np.argsort(values)[::-1]
    values, vectors = values[order], vectors[:, order]
    explained = np.cumsum(values) / np.sum(values)
    scores = (X - np.mean(X, axis=0)) @ vectors[:, :2]
    return scores @ vectors[:, :2].T, explained, np.argmax(explained >= 0.9) + 1


def robust_correlations(X):
    low, high = np.percentile(X, [25, 75], axis=0)
    scaled = np.clip((X - np.median(X, axis=0)) / (high - low), -3, 3)
    return np.round(np.corrcoef(scaled.T), 3), np.count_nonzero(np.abs(scaled) > 1.5, axis=0)


def tf_idf(counts):
    idf = np.log((1 + len(counts)) / (1 + np.count_nonzero(counts, axis=0))) + 1
    weights = counts * idf
    lengths = np.linalg.norm(weights, axis=1, keepdims=True)
    unit = np.divide(weights, lengths, out=np.zeros_like(weights), where=lengths > 0)
    return unit, np.sort(unit @ unit[0])[::-1][:4]


def low_pass_filter(signals, keep=3):
    spectrum = np.fft.rfft(signals, axis=1)
    spectrum[:, keep:] = 0
    smooth = np.fft.irfft(spectrum, signals.shape[1], axis=1)
    return smooth, np.std(signals - smooth, axis=1)
