"""Runs jobs on a real cluster with random faults. Each must match the sequential run, and leak no file or process."""

import contextlib
import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import psutil

import zmr
from tests.support.cluster import Cluster, find_free_port, read_part_files, run_zmr, wait_for_command, wait_until
from tests.support.gated_job import GATED_JOB, GatedJob

WORKER_COUNT = 3
MAP_COUNT = 12


class ChaosRunner:
    """Injects each fault while a task is blocked at a gate, so that the fault always occurs during the job.

    Each method in `FAULTS` returns whether it found a target for its fault.
    """

    JOB_FILE = GATED_JOB

    def __init__(self, directory, seed):
        self.random = random.Random(seed)
        self.gated_job = GatedJob(directory, MAP_COUNT)
        timeouts = {"heartbeat": "300ms", "dead_after": "1500ms", "resume_wait": "300ms"}
        self.cluster = Cluster(directory / "cluster", listen=f"127.0.0.1:{find_free_port()}", **timeouts)
        self.worker_settings = [
            {"listen": f"127.0.0.1:{find_free_port()}", "scratch": directory / f"scratch-{index}"}
            for index in range(WORKER_COUNT)
        ]
        self.outputs = [self.gated_job.output]
        self.workers = []
        self.expected_outputs = {}
        self.fault_counts = Counter()

    def run_job(self):
        """Run one job with random settings and faults, and verify its output."""
        gated_job, gates = self.gated_job, self._configure_job()
        gated_job.close_gates(*gates)
        self.command = self.cluster.start_job(self.JOB_FILE, resume=True, **self.options)
        for gate in gates:
            wait_until(lambda: gated_job.list_workers_at_gate(gate) or self.command.poll() is not None, gate)
            for inject_fault in self.random.sample(self.FAULTS, self.random.choice([1, 1, 2])):
                if inject_fault(self):
                    self.fault_counts[inject_fault.__name__] += 1
            gated_job.open_gates(gate)
        self._check_output(wait_for_command(self.command).report)
        self._check_cleanup()
        for output in self.outputs:
            shutil.rmtree(output)
        for path in gated_job.gate_directory.iterdir():
            path.unlink()

    def _configure_job(self):
        """Set random `options`, and return the gates at which to inject faults, in the order that tasks reach them."""
        choose = self.random.choice
        self.settings = {"reducers": choose([1, 5]), "stage_count": choose([1, 2]), "padding_bytes": 200}
        self.has_random_keys, backups = self.random.random() < 0.25, self.random.random() < 0.5
        self.options = self.gated_job.build_options(random_keys=self.has_random_keys, backups=backups, **self.settings)
        return [f"map{self.random.randrange(MAP_COUNT // 2, MAP_COUNT)}", f"reduce{self.random.randrange(12)}"]

    def _check_output(self, report):
        assert self.gated_job.list_items() == list(range(50 * MAP_COUNT))
        key_count = 12 + 5 * (self.settings["stage_count"] - 1)
        assert (report["counters"]["lines"], report["counters"]["keys"]) == (MAP_COUNT, key_count)
        if not self.has_random_keys:
            cache_key = tuple(self.settings.values())
            if cache_key not in self.expected_outputs:
                self.expected_outputs[cache_key] = self.gated_job.run_sequentially(**self.settings)
            assert read_part_files(self.gated_job.output) == self.expected_outputs[cache_key]

    def _check_cleanup(self):
        for worker in self.workers:
            worker.resume_process_tree()
            wait_until(lambda: not worker.list_leaked_resources(), f"{worker.scratch} to be clean")
            wait_until(lambda: len(list(worker.scratch.iterdir())) == 1, "a dead worker's files to be removed")
        for dead_worker in set(self.cluster.workers) - set(self.workers):
            wait_until(lambda: not dead_worker.list_process_tree(), "a dead worker's processes to exit")
        for output in self.outputs:
            assert sorted(os.listdir(output)) == ["_SUCCESS", *read_part_files(output)]

    def kill_worker(self):
        """Kill a worker's daemon, and start another with the same settings."""
        return self._replace_worker(lambda worker: worker.kill_process())

    def stop_worker(self):
        """Stop a worker with SIGINT, and start another with the same settings."""

        def interrupt_worker(worker):
            worker.process.send_signal(signal.SIGINT)
            worker.process.wait(60)

        return self._replace_worker(interrupt_worker)

    def pause_worker_until_lost(self):
        """Suspend a worker until the master declares it lost, and possibly until the job finishes."""
        worker = self.random.choice(self.workers)
        worker.pause_process_tree()
        worker_id = worker.id
        wait_until(lambda: worker_id not in self._get_live_worker_ids(), "the paused worker to be declared lost")
        if self.random.random() < 0.5 or len(self._get_live_worker_ids()) < 2:
            worker.resume_process_tree()
        return True

    def kill_task_process(self):
        """Kill one task process of any worker."""
        processes = [process for worker in self.workers for process in worker.list_task_processes()]
        return self._kill_random_process(processes)

    def kill_fork_server(self):
        """Kill the fork server of one worker."""
        return self._kill_random_process(psutil.Process(self.random.choice(self.workers).process.pid).children())

    def delete_map_output(self):
        """Delete shuffle files."""
        return self._corrupt_shuffle_files(Path.unlink)

    def truncate_map_output(self):
        """Truncate shuffle files at random offsets."""
        return self._corrupt_shuffle_files(
            lambda path: os.truncate(path, self.random.randrange(path.stat().st_size + 1))
        )

    def flip_bit_in_map_output(self):
        """Flip one random bit in each of several shuffle files."""

        def flip_bit(path):
            data = bytearray(path.read_bytes() or b"\0")
            data[self.random.randrange(len(data))] ^= 1 << self.random.randrange(8)
            path.write_bytes(data)

        return self._corrupt_shuffle_files(flip_bit)

    def kill_master(self):
        """Kill and restart the master, which continues the job."""
        for worker in self.workers:
            worker.resume_process_tree()
        self.cluster.master.kill_process()
        assert not any((output / "_SUCCESS").exists() for output in self.outputs)
        self.cluster.start_master()
        self.cluster.master.wait_for_event("worker.joined", WORKER_COUNT)
        self.cluster.master.wait_for_event("step.started")
        return True

    FAULTS = (
        kill_worker,
        stop_worker,
        pause_worker_until_lost,
        kill_task_process,
        kill_fork_server,
        delete_map_output,
        truncate_map_output,
        flip_bit_in_map_output,
        kill_master,
    )

    def _replace_worker(self, terminate_worker):
        index = self.random.randrange(WORKER_COUNT)
        self.workers[index].resume_process_tree()
        terminate_worker(self.workers[index])
        self.workers[index] = self.cluster.add_worker(**self.worker_settings[index])
        return True

    def _get_live_worker_ids(self):
        registered_ids = {event["worker"] for event in self.cluster.master.read_events("worker.joined")}
        return registered_ids - {event["worker"] for event in self.cluster.master.read_events("worker.lost")}

    def _kill_random_process(self, processes):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            self.random.choice(processes).kill()
            return True
        return False

    def _corrupt_shuffle_files(self, corrupt_file):
        paths = [path for worker in self.workers for path in worker.list_map_outputs()]
        paths += [path for worker in self.workers for path in worker.scratch.glob("worker-*/spool-*")]
        with contextlib.suppress(FileNotFoundError):
            for path in self.random.sample(paths, min(3, len(paths))):
                corrupt_file(path)
            return bool(paths)
        return False


class PipelineChaosRunner(ChaosRunner):
    """Runs a branching pipeline of datasets, with two joins and two outputs."""

    JOB_FILE = GATED_JOB.with_name("gated_pipeline.py")

    def __init__(self, directory, seed):
        super().__init__(directory, seed)
        self.outputs.append(directory / "second-out")

    def _configure_job(self):
        choose = self.random.choice
        self.settings = {"reducers": choose([1, 3]), "broadcast": choose([True, False])}
        self.options = self._build_options(self.outputs, backups=choose([True, False]), **self.settings)
        gate_counts = {"map": MAP_COUNT, "reduce": 12, "join": 50 * MAP_COUNT}
        return [f"{name}{self.random.randrange(count)}" for name, count in gate_counts.items()]

    def _build_options(self, outputs, **settings):
        paths = {
            "input_path": self.gated_job.directory / "in.txt",
            "first_output": outputs[0],
            "second_output": outputs[1],
        }
        options = self.gated_job.build_options(**paths, **settings)
        del options["input"], options["output"], options["split_size"]
        return options

    def _check_output(self, report):
        counters = [report["counters"][name] for name in ("lines", "keys", "matches")]
        assert counters == [MAP_COUNT, 12, 50 * MAP_COUNT]
        if not self.expected_outputs:  # No setting may affect the records or their order.
            outputs = [output.with_name(f"sequential-{output.name}") for output in self.outputs]
            run_zmr("submit", self.JOB_FILE, sequential=True, **self._build_options(outputs, broadcast=True))
            self.expected_outputs = dict(zip(self.outputs, (list(zmr.read(output)) for output in outputs), strict=True))
        assert {output: list(zmr.read(output)) for output in self.outputs} == self.expected_outputs


RUNNER_CLASSES = {"job": ChaosRunner, "pipeline": PipelineChaosRunner}


def run_jobs(directory, run_count, seed, scenario="job", report_progress=lambda _: None):
    """Run `run_count` jobs on one cluster in `directory`, and return the number of injected faults by name."""
    runner = RUNNER_CLASSES[scenario](directory, seed)
    with runner.cluster:
        runner.workers = [runner.cluster.add_worker(**settings) for settings in runner.worker_settings]
        for run_index in range(run_count):
            runner.run_job()
            report_progress(f"run {run_index + 1} of {run_count} passed")
    return runner.fault_counts


def main():
    """Run the command `chaos RUNS [SEED [job|pipeline]]`."""
    run_count, seed = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    scenario = sys.argv[3] if sys.argv[3:] else "job"
    directory = Path(tempfile.mkdtemp(prefix="zmr-chaos-"))
    print(f"Logs are in {directory}, which is retained if a run fails")
    fault_counts = run_jobs(directory, run_count, seed, scenario, partial(print, flush=True))
    shutil.rmtree(directory)
    print("Injected faults:")
    for name, count in fault_counts.most_common():
        print(f"{count:5}  {name.replace('_', ' ')}")


if __name__ == "__main__":
    main()
