"""Spark, DuckDB and Polars, as their documentation recommends: python -m benchmarks.other_engines ENGINE RESPONSE_FD.

The process warms up its engine, then runs one job per JSON line on stdin and writes its duration to RESPONSE_FD.
It imports only that engine's package, not zmr.
"""

import csv
import json
import operator
import os
import sys
import time

from benchmarks import workloads
from benchmarks.workloads import WORKLOADS

CORE_COUNT = len(os.sched_getaffinity(0))
PARTITION_COUNT = 4 * CORE_COUNT

SPARK_QUERIES = {
    "words": "select concat(k, '\t', count(*)) from (select explode(split(value, ' ')) k from t) group by k",
    "links": """
        select concat(k, '\t', array_join(sort_array(collect_set(s)), ' ')) from (
            select substring_index(value, '\t', 1) s, explode(split(substring_index(value, '\t', -1), ' ')) k from t
        ) group by k""",
    "sort": "select value from t order by substr(value, 1, 10)",
    "visits": """
        select concat(user, '\t', sum(int(gap is null or gap > 1800))) from (
            select user, ts - lag(ts) over (partition by user order by ts) gap
            from (select e.* from (select from_json(value, 'user string, ts long') e from t))
        ) group by user""",
}
DUCKDB_LINES = (
    "read_csv('{files}', columns={{'l': 'varchar'}}, delim='\x01', quote='', escape='', header=false,"
    " auto_detect=false)"
)
DUCKDB_QUERIES = {
    "words": "select k, count(*) from (select unnest(string_split(l, ' ')) k from {lines}) group by k order by k",
    "links": """
        select k, array_to_string(list_sort(list(distinct s)), ' ') from (
            select split_part(l, chr(9), 1) s, unnest(string_split(split_part(l, chr(9), 2), ' ')) k from {lines}
        ) group by k order by k""",
    "sort": "select l[:10] k, l[12:] from {lines} order by k",
    "visits": """
        select user, sum((gap is null or gap > 1800)::int) from (
            select user, ts - lag(ts) over (partition by user order by ts) gap
            from read_json('{files}', format='newline_delimited')
        ) group by user order by user""",
}


def _start_spark_session():
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.memory": "8g",
        "spark.python.worker.memory": "4g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": PARTITION_COUNT,
    }
    spark = SparkSession.builder.master(f"local[{CORE_COUNT}]").config(map=settings).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    spark.sparkContext.parallelize(range(100), 4).map(lambda key: (key, 1)).groupByKey().count()
    return spark


def _read_rdd(spark, workload, directory):
    context = spark.sparkContext
    if workload.input_format == "parquet":
        return spark.read.parquet(directory).rdd
    if workload.input_format == "csv":
        column_names = context.textFile(directory).first().split(",")
        rows = context.textFile(directory).mapPartitions(lambda lines: csv.DictReader(lines, column_names))
        return rows.filter(lambda row: row[column_names[0]] != column_names[0])
    if workload.input_name == "small-files":
        return context.wholeTextFiles(directory, PARTITION_COUNT).flatMap(lambda file: file[1].splitlines())
    return context.textFile(directory)


def _build_pagerank_rdd(pairs):
    graph = pairs.partitionBy(PARTITION_COUNT).cache()
    ranks = graph.mapValues(lambda _: workloads.INITIAL_RANK)
    for _ in range(workloads.PAGERANK_ITERATIONS):
        pages = graph.join(ranks, PARTITION_COUNT)
        contributions = pages.flatMap(lambda row: workloads.compute_contributions(row[0], row[1][1], row[1][0]))
        ranks = contributions.reduceByKey(operator.add, PARTITION_COUNT).mapValues(workloads.apply_damping)
    return ranks


def _start_spark_rdd():
    spark = _start_spark_session()

    def run_workload(name, input_directories, output_directory):
        workload = WORKLOADS[name]
        pairs, *other_inputs = (_read_rdd(spark, workload, path).flatMap(workload.map) for path in input_directories)
        reduce_function = workload.reduce
        partition_count = workload.reducer_count or PARTITION_COUNT
        match workload.job_type:
            case "sum":
                result = pairs.reduceByKey(operator.add, partition_count)
            case "sort":
                result = pairs.sortByKey(numPartitions=partition_count)
            case "join":
                groups = pairs.cogroup(*other_inputs, partition_count)
                result = groups.map(lambda group: (group[0], reduce_function(group[0], *group[1])))
            case "pagerank":
                result = _build_pagerank_rdd(pairs)
            case _:
                result = pairs.groupByKey(partition_count).map(lambda group: (group[0], reduce_function(*group)))
        result.map(lambda pair: f"{pair[0]}\t{pair[1]}").saveAsTextFile(output_directory)

    return run_workload


def _start_spark_sql():
    spark = _start_spark_session()
    spark.range(1000).selectExpr("id % 7 k").groupBy("k").count().collect()

    def run_workload(name, input_directories, output_directory):
        spark.read.text(input_directories).createOrReplaceTempView("t")
        spark.sql(SPARK_QUERIES[name]).write.text(output_directory)

    return run_workload


def _start_duckdb():
    import duckdb

    connection = duckdb.connect(config={"threads": CORE_COUNT, "autoinstall_known_extensions": False})

    def run_workload(name, input_directories, output_directory):
        os.mkdir(output_directory)
        files = f"{input_directories[0]}/*"
        query = DUCKDB_QUERIES[name].format(lines=DUCKDB_LINES.format(files=files), files=files)
        connection.sql(f"copy ({query}) to '{output_directory}/part-0' (header false, delimiter '\t', quote '')")

    return run_workload


def _build_polars_query(name, files):
    import polars as pl

    if name == "visits":
        events = pl.scan_ndjson(files, schema={"user": pl.String, "ts": pl.Int64})
        starts_visit = (pl.col("ts").sort().diff() > 1800).fill_null(True)
        return events.group_by("user").agg(starts_visit.sum()).sort("user")
    lines = pl.scan_csv(files, schema={"line": pl.String}, has_header=False, separator="\x01", quote_char=None)
    text = pl.col("line").str
    if name == "sort":
        return lines.select(key=text.head(10), payload=text.slice(11)).sort("key")
    if name == "words":
        return lines.select(word=text.split(" ")).explode("word").group_by("word").len().sort("word")
    fields = text.split_exact("\t", 1).struct
    links = lines.select(target=fields[1].str.split(" "), source=fields[0]).explode("target")
    return links.group_by("target").agg(pl.col("source").unique().sort().str.join(" ")).sort("target")


def _start_polars():
    import polars  # noqa: F401  The import is not part of the first run.

    def run_workload(name, input_directories, output_directory):
        os.mkdir(output_directory)
        query = _build_polars_query(name, f"{input_directories[0]}/*")
        query.sink_csv(f"{output_directory}/part-0", separator="\t", include_header=False, quote_style="never")

    return run_workload


_ENGINE_FACTORIES = {
    "spark-rdd": _start_spark_rdd,
    "spark-sql": _start_spark_sql,
    "duckdb": _start_duckdb,
    "polars": _start_polars,
}


def serve_requests(engine_name: str, response_fd: str) -> None:
    """Start the engine, then run and time each workload that stdin requests."""
    with open(int(response_fd), "w", buffering=1) as responses:
        os.set_inheritable(responses.fileno(), False)
        run_workload = _ENGINE_FACTORIES[engine_name]()
        print("ready", file=responses)
        for line in sys.stdin:
            start_time = time.perf_counter()
            run_workload(*json.loads(line))
            print(time.perf_counter() - start_time, file=responses)


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
