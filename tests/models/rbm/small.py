"""Machines small enough to sum over by brute force, from the energy alone."""

from itertools import product

import numpy as np
from scipy.special import gammaln, logsumexp

from densekit import RBM

_POINTS, _WIDTHS = np.polynomial.legendre.leggauss(40)
#: For each kind: a unit's values, and the log of each one's share of the base measure.
GRIDS = {
    "bernoulli": (np.array([0.0, 1]), np.zeros(2)),
    "spin": (np.array([-1.0, 1]), np.zeros(2)),
    "poisson": (np.arange(40.0), -gammaln(np.arange(40.0) + 1)),
    "gaussian": (9 * _POINTS, np.log(9 * _WIDTHS) - (9 * _POINTS) ** 2 / 2),
    "rectified": (5 * _POINTS + 5, np.log(5 * _WIDTHS) - (5 * _POINTS + 5) ** 2 / 2),
    "softmax": (np.arange(3.0), np.zeros(3)),
}
BOUNDED = ("bernoulli", "spin", "softmax")
PAIRINGS = [
    (visible, hidden)
    for visible in ("bernoulli", "spin", "softmax", "gaussian", "poisson")
    for hidden in ("bernoulli", "spin", "gaussian", "rectified")
    if visible in BOUNDED or hidden in BOUNDED
]


def _states(kind, count):
    values, logs = GRIDS[kind]
    places = np.array(list(product(range(len(values)), repeat=count)))
    return values[places], logs[places].sum(axis=1)


class Small:
    def __init__(self, visible, hidden, scale=0.6, **arguments):
        counts = [3 if kind in BOUNDED else 2 for kind in (visible, hidden)]
        levels = {"n_states": 3} if visible == "softmax" else {}
        self.rbm = rbm = RBM(counts[1], visible=visible, hidden=hidden, **levels, **arguments)
        (self.X, self.v_logs), (self.h, h_logs) = map(_states, (visible, hidden), counts)
        self.v = self.columns(self.X)
        rng = np.random.default_rng(3)
        scale *= 0.5 if {visible, hidden} & {"poisson", "spin"} else 1  # so that chains mix
        rbm.components_ = rng.normal(0, scale, (counts[1], self.v.shape[1]))
        rbm.intercept_visible_ = rng.normal(0, 0.4, self.v.shape[1])
        rbm.intercept_hidden_ = rng.normal(0, 0.4, counts[1])
        joint = self.v @ rbm.components_.T @ self.h.T + self.h @ rbm.intercept_hidden_ + h_logs
        joint += (self.v @ rbm.intercept_visible_ + self.v_logs)[:, None]
        self.log_z = logsumexp(joint)
        self.joint = np.exp(joint - self.log_z)
        self.p = self.joint.sum(axis=1)

    def columns(self, X):
        one_hot = self.rbm.visible == "softmax"
        return np.eye(3)[X.astype(int)].reshape(len(X), -1) if one_hot else X

    def gradient(self, rows, weights):
        """Of the mean log-likelihood of those rows of X, by the weights and the two biases."""
        data = np.zeros_like(self.joint)
        np.add.at(data, rows, self.joint[rows] * (weights / weights.sum() / self.p[rows])[:, None])
        change = data - self.joint
        return (
            self.h.T @ change.T @ self.v,
            change.sum(axis=1) @ self.v,
            change.sum(axis=0) @ self.h,
        )
