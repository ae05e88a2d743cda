"""A short, seeded run of the chaos test."""

from tests.faults import chaos


def test_jobs_produce_correct_output_under_random_faults(tmp_path):
    fault_counts = chaos.run_jobs(tmp_path, run_count=3, seed=1)

    assert fault_counts.total() >= 4


def test_branching_pipeline_matches_sequential_run_under_random_faults(tmp_path):
    fault_counts = chaos.run_jobs(tmp_path, run_count=1, seed=0, scenario="pipeline")

    assert fault_counts.total() >= 2
