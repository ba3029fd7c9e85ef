"""Distances from a token's hidden states to those of the correct and the incorrect tokens in the training set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy

from lmextract.base import compute_ranks_in_groups, split_range

MEAN_CELL_SIZE = 600  # Points. A query searches only one cell, so its cost barely grows with the training set.
MAX_POINTS_PER_LABEL = 2000  # Per cell. Identical states would otherwise make a cell arbitrarily large.
KMEANS_ITERATIONS = 8  # The clustering does not need to converge.
QUERY_BATCH_SIZE = 1024
INT8_SCALE = 127


@dataclass(frozen=True, eq=False)
class NearestNeighborIndex:
    """An inverted-file index of labeled hidden states, which are whitened, normalized and quantized to int8."""

    mean: np.ndarray
    whitening: np.ndarray
    centroids: np.ndarray  # [cells, dimensions]
    points: np.ndarray  # [points, dimensions], sorted by cell, then with the incorrect tokens first.
    offsets: np.ndarray  # [2 * cells + 1]. The points of a cell with a label start at `offsets[2 * cell + label]`.

    @classmethod
    def fit(cls, states: np.ndarray, labels: np.ndarray) -> tuple[Self, np.ndarray]:
        """Index `states` with their boolean `labels`. Also return the row of `states` of each indexed point."""
        # A few directions have nearly all the variance of hidden states, and would dominate every distance.
        mean = states.mean(axis=0, dtype=np.float64)
        variances, eigenvectors = np.linalg.eigh((states - mean).T @ (states - mean) / len(states))
        whitening = (eigenvectors / np.sqrt(variances.clip(0) + 1e-6)).astype(np.float32)
        mean = mean.astype(np.float32)
        points = _normalize_rows((states - mean) @ whitening)

        centroids = np.random.default_rng(0).choice(points, 1 + len(points) // MEAN_CELL_SIZE, replace=False)
        for _ in range(KMEANS_ITERATIONS):
            np.add.at(centroids, _assign_cells(points, centroids), points)
            centroids = _normalize_rows(centroids)

        buckets = 2 * _assign_cells(points, centroids) + labels
        rows = np.argsort(buckets, kind="stable")
        rows = rows[compute_ranks_in_groups(buckets[rows]) < MAX_POINTS_PER_LABEL]
        offsets = np.searchsorted(buckets[rows], np.arange(2 * len(centroids) + 1))
        quantized_points = np.rint(points[rows] * INT8_SCALE).astype(np.int8)
        return cls(mean, whitening, centroids, quantized_points, offsets), rows

    def compute_distances(
        self, states: np.ndarray, groups: tuple[np.ndarray, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        """Return the cosine distances from `states` to the nearest incorrect and correct points, and their ratio.

        If `groups` gives the groups of the states and of the indexed points, pairs within one group are excluded.
        """
        queries = _normalize_rows((states.astype(np.float32) - self.mean) @ self.whitening)
        similarities = np.zeros((2, len(queries)), np.float32)
        for cell, query_rows in _iter_cell_batches(_assign_cells(queries, self.centroids)):
            batch = queries.take(query_rows, axis=0).T
            for label in (0, 1):
                bucket = 2 * cell + label
                point_rows = slice(self.offsets[bucket], self.offsets[bucket + 1])
                products = _normalize_rows(self.points[point_rows].astype(np.float32)) @ batch
                if groups:
                    query_groups, point_groups = groups
                    products[point_groups[point_rows, None] == query_groups[query_rows]] = 0
                similarities[label, query_rows] = products.max(axis=0, initial=0)
        to_incorrect, to_correct = 1.001 - similarities  # The offset keeps the ratio finite.
        return {
            "distance_to_wrong": to_incorrect,
            "distance_to_right": to_correct,
            "distance_ratio": to_incorrect / to_correct,
        }

    def to_bytes(self) -> bytes:
        """Serialize the index as safetensors, under the keys of the ranker file format."""
        arrays = {
            "mean": self.mean,
            "whitening": self.whitening,
            "centres": self.centroids,
            "points": self.points,
            "bounds": self.offsets,
        }
        return safetensors.numpy.save({key: np.ascontiguousarray(array) for key, array in arrays.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Restore an index from the `content` that `to_bytes` returned."""
        arrays = safetensors.numpy.load(content)
        return cls(arrays["mean"], arrays["whitening"], arrays["centres"], arrays["points"], arrays["bounds"])


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of `vectors` to unit Euclidean length."""
    return vectors / (np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-12)


def _assign_cells(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return, for each row of `points`, the index of the centroid with the highest dot product."""
    batches = split_range(len(points) or 1, QUERY_BATCH_SIZE)
    return np.concatenate([(points[batch] @ centroids.T).argmax(axis=1) for batch in batches])


def _iter_cell_batches(cells: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Group the indices of `cells` by value, and yield each cell with batches of up to `QUERY_BATCH_SIZE` indices."""
    order = np.argsort(cells, kind="stable")
    for cell, indices in enumerate(np.split(order, np.bincount(cells).cumsum()[:-1])):
        for batch in split_range(len(indices), QUERY_BATCH_SIZE):
            yield cell, indices[batch]
