"""The job file of the cache benchmark, which runs and edits a copy of it."""

import operator
from itertools import pairwise

import zmr

SESSION_GAP_SECONDS = 1800


def iter_sessions(group):
    """Yield the landing page and the duration of each session of one user."""
    _, views = group
    start, landing_page = views[0]
    for (previous, _), (timestamp, page) in pairwise(views):
        if timestamp - previous > SESSION_GAP_SECONDS:
            yield landing_page, previous - start
            start, landing_page = timestamp, page
    yield landing_page, views[-1][0] - start


def format_row(pair):
    """Return the output row of one landing page."""
    return {"page": pair[0], "time": pair[1] // 60}


def job(pipeline: str, logs: str, output: str) -> list[zmr.Sink]:
    """Rank landing pages by the time of their sessions, in three stages, or sum the traffic of each page, in one."""
    events = zmr.read_jsonl(logs)
    if pipeline == "traffic":
        rows = events.map(lambda event: (event["page"], event["bytes"])).reduce_by_key(operator.add)
    else:
        views = events.map(lambda event: (event["user"], (event["ts"], event["page"])))
        durations = views.group_by_key(sort_values=True).flat_map(iter_sessions).reduce_by_key(operator.add)
        rows = durations.sort_by(lambda pair: (-pair[1], pair[0])).map(format_row)
    return [rows.write_jsonl(output, lazy=True)]
