"""Selects where an action runs: on the cluster of a `with` block, on a default cluster, or sequentially."""

import contextlib
import dataclasses
import os
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from zmr.api.cluster import Cluster, find_entered_cluster, get_cluster_options, list_cluster_keywords
from zmr.api.keywords import parse_keywords
from zmr.api.pipeline_runner import ActionContext
from zmr.client.work_directory import WorkDirectory
from zmr.config import ClusterOptions, RunOptions
from zmr.errors import UsageError

MAX_IDLE_CLUSTERS = 2
"""The number of default clusters that are kept although they run no action and hold no persisted dataset."""


class _DefaultClusters:
    """The clusters and the sequential work directories that actions have created, by their options."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._clusters: dict[ClusterOptions, Cluster] = {}
        """From least to most recently used."""
        self._action_counts: Counter[Cluster] = Counter()
        self._work_directories: dict[ClusterOptions, WorkDirectory] = {}

    @contextlib.contextmanager
    def use_cluster(self, options: ClusterOptions) -> Iterator[Cluster]:
        """Yield the cluster with `options`. Start it if there is none, or if it has failed."""
        with self._lock:
            cluster = self._clusters.pop(options, None)
            if cluster and not cluster.is_open:
                cluster.close()
                cluster = None
            self._clusters[options] = cluster = cluster or Cluster(**list_cluster_keywords(options))
            self._close_idle_clusters()
            self._action_counts[cluster] += 1
        try:
            yield cluster
        finally:
            with self._lock:
                self._action_counts -= Counter([cluster])

    def get_work_directory(self, options: ClusterOptions) -> WorkDirectory:
        """Return the work directory for sequential actions with `options`."""
        options = ClusterOptions(scratch=options.scratch, work_directory=options.work_directory)
        return self._work_directories.setdefault(options, WorkDirectory(options))

    def _close_idle_clusters(self) -> None:
        if len(self._clusters) > MAX_IDLE_CLUSTERS:
            idle_options = [
                options
                for options, cluster in self._clusters.items()
                if not (self._action_counts[cluster] or cluster.work_directory.is_in_use)
            ]
            for options in idle_options[:-MAX_IDLE_CLUSTERS]:
                self._clusters.pop(options).close()


_default_clusters = _DefaultClusters()


@contextlib.contextmanager
def open_action_context(keywords: Mapping[str, Any], cluster: Cluster | None = None) -> Iterator[ActionContext]:
    """Yield the context for an action with `keywords`, the options of `zmr.run`.

    It runs on `cluster`, else on the innermost `with zmr.Cluster()`, else on the default cluster for its options.
    """
    options = parse_keywords(RunOptions, keywords)
    cluster_options = get_cluster_options(options)
    if options.sequential:
        yield ActionContext(options, _default_clusters.get_work_directory(cluster_options), None)
        return
    if cluster is None and (entered_cluster := find_entered_cluster()):
        _check_cluster_keywords(entered_cluster, cluster_options, [name for name in keywords if keywords[name]])
        if entered_cluster.is_inherited:  # A forked process needs its own connection.
            cluster_options = dataclasses.replace(entered_cluster.options, dashboard_enabled=False)
        else:
            cluster = entered_cluster
    with contextlib.nullcontext(cluster) if cluster else _default_clusters.use_cluster(cluster_options) as cluster:
        yield ActionContext(options, cluster.work_directory, cluster)


def _check_cluster_keywords(cluster: Cluster, options: ClusterOptions, explicit_names: Collection[str]) -> None:
    cluster_keywords = list_cluster_keywords(cluster.options)
    for name, value in list_cluster_keywords(options).items():
        if name in explicit_names and value != cluster_keywords[name]:
            raise UsageError(
                f"{name}={value!r} differs from the enclosing `with` block's {cluster!r}. "
                f"Pass {name} to zmr.Cluster, or run the action outside the block"
            )


def _forget_inherited_clusters() -> None:
    global _default_clusters
    _default_clusters = _DefaultClusters()


os.register_at_fork(after_in_child=_forget_inherited_clusters)
