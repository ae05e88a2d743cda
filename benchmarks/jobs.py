"""The job file of the benchmarks. `--param name=` selects the workload."""

import zmr
from benchmarks import workloads
from benchmarks.workloads import WORKLOADS, Workload


def job(name: str, batch: bool = False) -> zmr.Job:
    """Return the job for workload `name`. With `batch`, it uses batch functions."""
    if batch:
        from benchmarks.batch_jobs import BATCH_JOBS

        return BATCH_JOBS[name]
    workload = WORKLOADS[name]
    options = {"read": workload.input_format, "map": workload.map, "reducers": workload.reducer_count, "write": "tsv"}
    reduce_function = workload.reduce

    def reduce_group(key, values):
        yield key, reduce_function(key, values)

    def join_groups(key, users, orders):
        yield key, reduce_function(key, users, orders)

    match workload.job_type:
        case "sum":
            return zmr.Job(**options, combine=sum)
        case "sort":
            return zmr.Job(**options, partition="range")
        case "join":
            return zmr.Job(map={"users": workload.map, "orders": workload.map}, reduce=join_groups, write="tsv")
        case "pagerank":
            return _build_pagerank_job(workload)
    return zmr.Job(**options, reduce=reduce_group)


def _build_pagerank_job(workload: Workload) -> zmr.Job:
    def distribute_initial_rank(line):
        for page, targets in workload.map(line):
            yield from distribute_rank((page, workloads.INITIAL_RANK, targets))

    def distribute_rank(record):
        page, rank, targets = record
        yield page, targets
        yield from workloads.compute_contributions(page, rank, targets)

    def update_rank(page, values):
        targets, contribution_sum = [], 0
        for value in values:
            if type(value) is list:
                targets = value
            else:
                contribution_sum += value
        yield page, workloads.apply_damping(contribution_sum), targets

    def emit_final_rank(page, values):
        for _, rank, _ in update_rank(page, values):
            yield page, rank

    pagerank_job = zmr.Job(map=distribute_initial_rank, reduce=update_rank)
    for _ in range(workloads.PAGERANK_ITERATIONS - 2):
        pagerank_job = pagerank_job.then(map=distribute_rank, reduce=update_rank)
    return pagerank_job.then(map=distribute_rank, reduce=emit_final_rank, write="tsv")
