"""The reverse-links job on a real crawl, in each execution mode."""

from tests.support.cluster import read_part_files, run_zmr

JOB_MODULE = "zmr.examples.reverse_links"


def test_output_is_identical_in_embedded_sequential_and_cluster_modes(samples, tmp_path, healthy_cluster):
    options = {"input": samples / "warc", "reducers": 3, "split_size": "1KB"}

    run_zmr("submit", JOB_MODULE, output=tmp_path / "embedded", **options)
    run_zmr("submit", JOB_MODULE, output=tmp_path / "sequential", sequential=True, **options)
    report = healthy_cluster.submit_job(JOB_MODULE, output=tmp_path / "cluster", **options).report

    expected = read_part_files(tmp_path / "sequential")
    assert read_part_files(tmp_path / "embedded") == expected
    assert read_part_files(tmp_path / "cluster") == expected
    assert report["maps"] == 3 and report["counters"]["zmr.output_records"] > 100
    assert report["locality"]["shuffle_on_rack"] > 0
