"""A job with several stages, in each of which a worker is killed."""

from tests.support.cluster import read_part_files, run_zmr, wait_for_command, wait_until, write_file

JOB_SOURCE = """
    import os, pathlib, time, zmr

    def job(gates: pathlib.Path):
        def pass_gate(stage, key):
            if key == 0 and (gates / f"closed-{stage}").exists():
                (gates / f"reached-{stage}-on-{os.environ['WORKER']}").touch()
                time.sleep(1000)

        def join_orders(user, users, orders):
            pass_gate("join", user)
            for city in users:
                yield city, (user, sum(orders))

        def select_top_user(city, totals):
            pass_gate("top", city)
            yield city % 3, (city, max(totals, key=lambda total: total[1]))

        def list_cities(region, cities):
            pass_gate("list", region)
            yield region, list(cities)

        readers = {"users": zmr.Csv(types={"id": int, "city": int}), "orders": "jsonl"}
        mappers = {"users": lambda row: [(row["id"], row["city"])], "orders": lambda order: [tuple(order)]}
        join_stage = zmr.Job(read=readers, map=mappers, reduce=join_orders)
        return join_stage.then(reduce=select_top_user).then(reduce=list_cities)
"""


def test_three_stage_join_completes_when_worker_is_killed_in_each_stage(start_cluster, gated_job, tmp_path):
    job_file = write_file(tmp_path / "job.py", JOB_SOURCE)
    users = write_file(tmp_path / "users.csv", "id,city\n" + "".join(f"{index},{index % 17}\n" for index in range(300)))
    orders = write_file(
        tmp_path / "orders.jsonl", "".join(f"[{index * 7 % 300}, {index % 13}]\n" for index in range(2000))
    )
    options = {
        "input": [f"users={users}", f"orders={orders}"],
        "param": f"gates={gated_job.gate_directory}",
        "reducers": 4,
    }
    cluster = start_cluster(4)
    gated_job.close_gates("join", "top", "list")

    command = cluster.start_job(job_file, output=tmp_path / "out", split_size="1KB", no_backups=True, **options)
    for stage in ("join", "top", "list"):
        worker = cluster.workers[gated_job.wait_at_gate(stage)]
        gated_job.open_gates(stage)
        worker.kill_process()
    wait_for_command(command)

    run_zmr("submit", job_file, output=tmp_path / "sequential", sequential=True, **options)
    assert read_part_files(tmp_path / "out") == read_part_files(tmp_path / "sequential")
    assert sum(part.count(b"\n") for part in read_part_files(tmp_path / "out").values()) == 3
    failures = cluster.master.read_events("task.failed")
    lost_tasks = [event["task"] for event in failures if event["ending"] == "worker lost"]
    assert {task.split("-")[1] for task in lost_tasks} == {"0", "1", "2"}
    killed_workers = [worker for worker in cluster.workers if worker.process.poll() is not None]
    wait_until(lambda: not any(worker.list_process_tree() for worker in killed_workers))
