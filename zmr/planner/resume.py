"""Decides which stages of an earlier run a resumed job need not run again."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from zmr.fingerprint.job_fingerprint import digest_value
from zmr.model.stages import StageNode
from zmr.model.tasks import StageSummary


def digest_upstream_output(node: StageNode, summaries: Mapping[int, StageSummary]) -> str:
    """Return a digest of the files that the stage `node` may read. Each attempt's files have unique tokens."""
    return digest_value([[staged.token for staged in summaries[index].files] for index in node.upstream_stages])


def select_completed_stages(
    nodes: Sequence[StageNode], summaries: Mapping[int, StageSummary], has_intact_files: Callable[[int], bool]
) -> dict[int, StageSummary]:
    """Return those of `summaries` whose stages need not run again.

    Only files that are still needed are checked: those of an output, and those that an incomplete stage may read.
    A stage that runs again may produce other records, so everything downstream of it runs again too.
    """
    consumers: defaultdict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for upstream_index in node.upstream_stages:
            consumers[upstream_index].append(index)
    completed = dict(summaries)
    incomplete_indexes = [index for index in range(len(nodes)) if index not in completed]
    unchecked_indexes = [index for index in completed if index not in consumers]
    intact_indexes = set()
    while incomplete_indexes or unchecked_indexes:
        if incomplete_indexes:
            index = incomplete_indexes.pop()
            incomplete_indexes += [other for other in consumers.get(index, ()) if completed.pop(other, None)]
            unchecked_indexes += nodes[index].upstream_stages
        elif (index := unchecked_indexes.pop()) in completed and index not in intact_indexes:
            if has_intact_files(index):
                intact_indexes.add(index)
            else:
                del completed[index]
                incomplete_indexes.append(index)
    return completed


def list_obsolete_stages(nodes: Sequence[StageNode], completed: Mapping[int, StageSummary]) -> list[int]:
    """Return the stages whose output is an intermediate that only `completed` stages read."""
    consumed_indexes = {other for node in nodes for other in node.upstream_stages}
    needed_indexes = {
        other for index, node in enumerate(nodes) if index not in completed for other in node.upstream_stages
    }
    return sorted(consumed_indexes - needed_indexes)
