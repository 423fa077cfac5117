"""Ridge regression, which is the posterior mean of a Gaussian process with a linear kernel.

Rasmussen and Williams (2006), section 5.4.2, derive the leave-one-out formula.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve


class RidgeRegression:
    """Minimizes Σ ‖features·kernel + bias − target‖² + penalty·(‖kernel‖² + ‖bias‖²).

    One Cholesky factorization, of the primal or the dual system, serves any number of targets and
    their leave-one-out predictions, which scikit-learn's `Ridge` does not offer.

    Parameters
    ----------
    features : array of shape (row_count, width)
    penalty : float
    """

    def __init__(self, features: np.ndarray, penalty: float) -> None:
        self._penalty = penalty
        self._inputs = np.hstack([features, np.ones((len(features), 1))], dtype="f")
        self._is_dual = len(features) <= features.shape[1]
        gram = self._inputs @ self._inputs.T if self._is_dual else self._inputs.T @ self._inputs
        gram[np.diag_indices(len(gram))] += penalty
        self._cholesky = cho_factor(gram, overwrite_a=True, check_finite=False)

    def fit_targets(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the kernel (width, output_count) and bias of (row_count, output_count) targets."""
        targets = targets.astype("f")
        if self._is_dual:
            solution = self._inputs.T @ self._solve_system(targets)
        else:
            solution = self._solve_system(self._inputs.T @ targets)
        return solution[:-1], solution[-1]

    def predict_leave_one_out(self, targets: np.ndarray) -> np.ndarray:
        """Predict each row of (row_count, output_count) `targets` from all the other rows."""
        if self._is_dual:
            inverse = self._solve_system(np.eye(len(targets), dtype="f"))
            leverages = 1 - self._penalty * np.diag(inverse)
        else:
            leverages = np.sum(self._inputs.T * self._solve_system(self._inputs.T), axis=0)
        predictions = self._inputs @ np.vstack(self.fit_targets(targets))
        return targets - (targets - predictions) / (1 - leverages[:, None])

    def _solve_system(self, right_hand_side: np.ndarray) -> np.ndarray:
        return cho_solve(self._cholesky, right_hand_side, check_finite=False)
