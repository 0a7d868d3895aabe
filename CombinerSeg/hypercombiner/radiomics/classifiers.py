"""Trained classifiers, stored as plain arrays. Calling one maps a (row, feature) table to scores in [0, 1].

The field names are the array names in model files.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.errors import ClassifierError

LEAF = -1
# These limits bound the prediction time of any model file.
MAX_TREES, MAX_DEPTH, MAX_SUPPORT_VECTORS = 2000, 64, 50_000
_MAX_MAGNITUDE = 3e38  # No sum of such values overflows in float64.
_CHUNK_SIZE = 1 << 16  # (row, tree) or (row, support vector) pairs: few enough to fit in the CPU cache.


@dataclass(frozen=True, eq=False)
class RandomForest:
    """The nodes of all trees in depth-first order, so that a node's left child is the next node."""

    roots: Array
    feature: Array
    """The column that each node tests, or `LEAF`."""
    value: Array
    """The threshold above which a row goes to the `right` child. At a leaf, the score."""
    right: Array

    def validate_arrays(self, feature_count: int) -> None:
        node_count = self.value.size
        _require_array("roots", self.roots, "i", (self.roots.size,))
        for name, dtype_kind in {"value": "f", "feature": "i", "right": "i"}.items():
            _require_array(name, getattr(self, name), dtype_kind, (node_count,))
        _require_range("roots", "the tree count", np.array(len(self.roots)), 1, MAX_TREES)
        _require_range("feature", "feature indices", self.feature, LEAF, feature_count - 1)
        _require_range("value", "leaf scores", self.value[self.feature == LEAF], 0, 1)
        nodes, depth = self.roots.astype(np.intp), 0
        while nodes.size:  # A cycle exceeds the depth limit too.
            _require_range("right", "the tree depth", np.array(depth), 0, MAX_DEPTH)
            _require_range("right" if depth else "roots", "node indices", nodes, 0, node_count - 1)
            splits = nodes[self.feature[nodes] != LEAF]
            nodes, depth = np.union1d(splits + 1, self.right[splits]), depth + 1

    def __call__(self, rows: Array) -> Array:
        return np.concatenate([self._score_rows(chunk) for chunk in _split_rows(rows, len(self.roots))])

    def _score_rows(self, rows: Array) -> Array:
        cells = rows.ravel()
        nodes = np.repeat(self.roots.astype(np.intp), len(rows))
        row_starts = np.tile(np.arange(len(rows)) * rows.shape[1], len(self.roots))
        active = np.flatnonzero(self.feature[nodes] != LEAF)
        while active.size:
            current = nodes[active]
            goes_right = cells[row_starts[active] + self.feature[current]] > self.value[current]
            nodes[active] = children = np.where(goes_right, self.right[current], current + 1)
            active = active[self.feature[children] != LEAF]
        return np.asarray(self.value[nodes].reshape(len(self.roots), -1).mean(axis=0, dtype=float))


@dataclass(frozen=True, eq=False)
class SupportVectorClassifier:
    """An RBF support vector classifier. Its score is the logistic function of its decision value."""

    centre: Array
    scale: Array
    """`(row - centre) / scale` is in units of the kernel width, as are `vectors`."""
    vectors: Array
    weights: Array
    bias: Array

    def validate_arrays(self, feature_count: int) -> None:
        count, row = self.weights.size, (feature_count,)
        shapes = {"centre": row, "scale": row, "vectors": (count, *row), "weights": (count,), "bias": (1,)}
        for name, shape in shapes.items():
            _require_array(name, getattr(self, name), "f", shape)
        _require_range("vectors", "the vector count", np.array(count), 1, MAX_SUPPORT_VECTORS)
        _require_range("scale", "scales", self.scale.astype(float), np.nextafter(1e-37, 1), _MAX_MAGNITUDE)

    def __call__(self, rows: Array) -> Array:
        vectors, decisions = self.vectors.astype(float), []
        squared_norms = np.square(vectors).sum(axis=1)
        for chunk in _split_rows(rows, len(vectors) // 8):
            scaled = (chunk.astype(float) - self.centre) / self.scale
            exponents = 2 * scaled @ vectors.T - squared_norms - np.square(scaled).sum(axis=1, keepdims=True)
            decisions.append(np.exp(exponents.clip(-100, 0)) @ self.weights)
        return np.asarray(expit(np.concatenate(decisions) + self.bias))


type Classifier = RandomForest | SupportVectorClassifier
CLASSIFIERS: dict[str, type[Classifier]] = {"forest": RandomForest, "svc": SupportVectorClassifier}


def _split_rows(rows: Array, cost_per_row: int) -> list[Array]:
    return np.array_split(np.asarray(rows, np.float32), 1 + len(rows) * cost_per_row // _CHUNK_SIZE)


def _require_array(name: str, array: Array, dtype_kind: str, shape: tuple[int, ...]) -> None:
    if array.dtype.kind != dtype_kind or array.shape != shape:
        reason = f"the classifier array `{name}` has the wrong type or shape ({array.dtype}, {array.shape})"
        raise ClassifierError(reason, array=name, quantity="type and shape")
    _require_range(name, "values", array.astype(float), -_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def _require_range(name: str, quantity: str, values: Array, low: float, high: float) -> None:
    if not ((low <= values) & (values <= high)).all():
        reason = f"the classifier is damaged: {quantity} in `{name}` must be from {low:g} to {high:g}"
        raise ClassifierError(reason, array=name, quantity=quantity)
