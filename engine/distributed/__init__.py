"""Distributes generation and scoring over the workers of a Dask cluster. Dask is imported only when one is used."""

from .cluster import Cluster
