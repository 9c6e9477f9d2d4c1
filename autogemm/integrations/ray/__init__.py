"""Building and timing on a Ray cluster. The search stays in the caller, and so do all its results."""

from autogemm.integrations.ray.cluster import open_cluster

__all__ = ["open_cluster"]
