"""The peers, each as a function from a case to labels, and the two measures of quality."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import xlogy

from benchmarks.cases import Case


def sib(case: Case) -> np.ndarray:
    from sib import SIB

    model = SIB(case.n_groups, uniform_prior=False, n_jobs=1, random_state=0)
    return model.fit(scipy.sparse.csr_matrix(case.joint)).labels_


def svd(case: Case, both_sides: bool = False) -> np.ndarray:
    from sklearn.cluster import KMeans
    from sklearn.decomposition import TruncatedSVD
    from sklearn.preprocessing import normalize

    left, right = (
        np.maximum(np.asarray(case.joint.sum(axis)).ravel(), 1e-300) ** -0.5 for axis in (1, 0)
    )
    if scipy.sparse.issparse(case.joint):
        scaled = scipy.sparse.diags_array(left) @ case.joint @ scipy.sparse.diags_array(right)
    else:
        scaled = left[:, None] * case.joint * right
    model = TruncatedSVD(case.n_groups, algorithm="arpack", random_state=0)
    points = model.fit_transform(scaled)
    if both_sides:
        points = np.hstack([points, model.components_.T * model.singular_values_])
    return KMeans(case.n_groups, n_init=3, random_state=0).fit_predict(normalize(points))


def gpcca(case: Case, search: tuple[int, int] | None = None) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from pygpcca import GPCCA

        model = GPCCA(case.matrix, eta=case.weights, method="brandts")
        return model.optimize(search or case.n_groups).macrostate_assignment


def pcca(case: Case) -> np.ndarray:
    """Reversible chains only."""
    from deeptime.markov import pcca

    matrix = case.matrix.toarray() if scipy.sparse.issparse(case.matrix) else case.matrix
    return pcca(matrix, case.n_groups).assignments


PEERS: dict[str, Callable[[Case], np.ndarray]] = {
    "sib": sib,
    "SVD": svd,
    "SVD-2": partial(svd, both_sides=True),
    "G-PCCA": gpcca,
    "PCCA+": pcca,
}


def information_kept(joint: Any, labels: Any) -> float:
    """Return I(group; next state) in nats, computed apart from the library."""
    labels = np.unique(np.asarray(labels), return_inverse=True)[1]
    groups = scipy.sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
    table = scipy.sparse.csr_array(groups @ joint / joint.sum())
    cells, rows, columns = (xlogy(p, p).sum() for p in (table.data, table.sum(1), table.sum(0)))
    return float(cells - rows - columns)


def ari(truth: Any, labels: Any) -> float:
    from sklearn.metrics import adjusted_rand_score

    return float(adjusted_rand_score(truth, np.asarray(labels)))
