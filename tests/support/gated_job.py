"""The input, the gates and the expected output of `jobs/gated.py`.

A gate is a synchronization point in the job, such as `map3` or `reduce0`. A task blocks there while the gate is closed.
"""

import json
from pathlib import Path

from tests.support.cluster import read_part_files, run_zmr, wait_until

GATED_JOB = Path(__file__).parent / "jobs" / "gated.py"


class GatedJob:
    """Controls runs of the gated job, with all their files in `directory`."""

    def __init__(self, directory, map_count=8):
        self.directory = directory
        self.gate_directory = directory / "gates"
        self.gate_directory.mkdir()
        self.output = directory / "out"
        self.set_map_count(map_count)

    def set_map_count(self, map_count):
        """Write an input file with one line for each map task."""
        self.map_count = map_count
        (self.directory / "in.txt").write_text("".join(f"{index:03}\n" for index in range(map_count)))

    def build_options(self, *, reducers=4, backups=False, output=None, **parameters):
        """Return the options of `zmr submit` that run the job with `parameters`."""
        return {
            "input": self.directory / "in.txt",
            "output": output or self.output,
            "split_size": "4B",
            "reducers": reducers,
            "param": [f"{name}={value}" for name, value in ({"gates": self.gate_directory} | parameters).items()],
            "backups" if backups else "no_backups": True,
        }

    def close_gates(self, *names):
        """Block the tasks that reach the gates with `names`. A name that ends in `-on-N` applies only to worker N."""
        for name in names:
            (self.gate_directory / f"closed-{name}").touch()

    def open_gates(self, *names):
        """Open the gates with `names`, or all gates by default."""
        for path in [self.gate_directory / f"closed-{name}" for name in names] or self.gate_directory.glob("closed-*"):
            path.unlink()

    def list_workers_at_gate(self, name):
        """Return the indexes, as strings, of the workers that have reached the gate `name`."""
        return sorted(path.name.rpartition("-")[2] for path in self.gate_directory.glob(f"reached-{name}-on-*"))

    def wait_at_gate(self, name):
        """Wait until a task reaches the gate `name`. Return its worker's index, or None in a local run."""
        worker_index = wait_until(lambda: self.list_workers_at_gate(name), f"a task to reach {name}")[0]
        return int(worker_index) if worker_index else None

    def run_sequentially(self, **settings):
        """Run the job with `--sequential` and no closed gate, and return its part files."""
        gate_directory, output_directory = self.directory / "no-gates", self.directory / "sequential"
        gate_directory.mkdir(exist_ok=True)
        options = self.build_options(output=output_directory, gates=gate_directory, **settings)
        run_zmr("submit", GATED_JOB, sequential=True, overwrite=True, **options)
        return read_part_files(output_directory)

    def check_output(self, report, **settings):
        """Assert that the output equals the sequential run's, has each item once, and that the counters are exact."""
        assert read_part_files(self.output) == self.run_sequentially(**settings)
        assert self.list_items() == list(range(50 * self.map_count))
        assert (report["counters"]["lines"], report["counters"]["keys"]) == (self.map_count, 12)
        assert sorted(path.name for path in self.output.iterdir()) == ["_SUCCESS", *read_part_files(self.output)]

    def list_items(self):
        """Return the items in the output, sorted."""
        records = [json.loads(line) for part in read_part_files(self.output).values() for line in part.splitlines()]
        return sorted(item for _, items in records for item in items)
