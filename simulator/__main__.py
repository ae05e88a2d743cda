"""The command line of `scripts/simulate`."""

import argparse
import sys
import time
from collections import Counter

from simulator.scale.job import WORKER_COUNT, Scale
from simulator.scale.report import EXPERIMENTS, run_experiments
from simulator.seeds import SeededRun


def run_seeds(first_seed: int, seed_count: int) -> int:
    """Run consecutive seeds, and print how many reached each branch. Return the exit status."""
    seed_count_by_branch: Counter[str] = Counter()
    failure_count = 0
    for seed in range(first_seed, first_seed + seed_count):
        run = SeededRun(seed)
        try:
            run.run_simulation()
        except Exception as error:
            failure_count += 1
            print(f"seed {seed}: {error!r}", flush=True)
        seed_count_by_branch.update(run.compute_coverage().keys())
    for branch, count in sorted(seed_count_by_branch.items()):
        print(f"{count:>8,}  {branch}")
    print(f"{seed_count:,} seeds, {failure_count:,} failed, {time.process_time():.0f} s of CPU")
    return 1 if failure_count else 0


def print_trace(seed: int) -> None:
    """Run `seed`, and print its parameters and log events. The exception of a failed run propagates afterwards."""
    run = SeededRun(seed)
    print(run.cluster.network.fault_rates, *(client.workload for client in run.cluster.clients.values()), sep="\n")
    try:
        run.run_simulation()
    finally:
        for event in run.cluster.trace:
            print(f"{event.time:8.3f} {event.name}", *(f"{name}={value}" for name, value in event.fields.items()))
        sys.stdout.flush()


def main() -> None:
    """Run the subcommand that the command line names."""
    parser = argparse.ArgumentParser("simulate", description="Run the real master and workers in simulated time.")
    commands = parser.add_subparsers(dest="command", required=True)
    seeds = commands.add_parser("seeds", help="run many seeds with random faults, and count the branches reached")
    seeds.add_argument("count", type=int)
    seeds.add_argument("--first", type=int, default=0)
    commands.add_parser("trace", help="run one seed, and print its log events").add_argument("seed", type=int)
    reference = commands.add_parser("reference", help="run the 10 TB job, and print its measurements (needs 10 GB)")
    reference.add_argument("--part", action="append", choices=EXPERIMENTS, help="run only this part; may be repeated")
    reference.add_argument("--scale", type=float, default=1.0, help="the fraction of the workers and the input")
    arguments = parser.parse_args()
    if arguments.command == "reference":
        run_experiments(Scale(round(WORKER_COUNT * arguments.scale)), arguments.part or list(EXPERIMENTS))
    elif arguments.command == "seeds":
        sys.exit(run_seeds(arguments.first, arguments.count))
    else:
        print_trace(arguments.seed)


if __name__ == "__main__":
    main()
