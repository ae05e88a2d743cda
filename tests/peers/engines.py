"""Writes and reads files with another engine. It runs in the engines' own environment, which has no zmr.

Usage: engines.py ENGINE DIRECTORY

It makes the calls in `DIRECTORY/ENGINE-request.pickle`, and saves each result or error in `ENGINE-results.pickle`.
"""

import os
import pickle
import sys
from importlib import import_module
from pathlib import Path

EXTENSIONS = {"gzip": ".gz", "zstd": ".zst", "bz2": ".bz2", "xz": ".xz", "zip": ".zip", "tar": ".tar", "default": ""}


def list_data_files(directory):
    return sorted(map(str, Path(directory).rglob("part-*")))


class Spark:
    def __init__(self, directory):
        os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
        builder = import_module("pyspark.sql").SparkSession.builder.master("local[1]")
        settings = {"ui.enabled": "false", "driver.host": "127.0.0.1", "driver.bindAddress": "127.0.0.1"}
        settings |= {"sql.session.timeZone": "UTC", "sql.warehouse.dir": directory / "warehouse"}
        settings |= {"local.dir": directory / "spark-local", "driver.extraJavaOptions": "-XX:TieredStopAtLevel=1"}
        for name, value in settings.items():
            builder.config(f"spark.{name}", str(value))
        self._session = builder.getOrCreate()
        self._frames = {}

    def write_rows(self, rows, format_name, codec, directory, by):
        if (key := repr(rows)) not in self._frames:
            self._frames[key] = self._session.createDataFrame(import_module("pyarrow").Table.from_pylist(rows))
        frame = self._frames[key]
        writer = (frame.limit(0) if codec == "empty" else frame).write.mode("overwrite").partitionBy(*by)
        options = {} if codec in ("default", "empty") else {"compression": codec}
        writer.save(str(directory), {"jsonl": "json", "lines": "text"}.get(format_name, format_name), **options)

    def read_rows(self, directory, format_name):
        options = {"header": True, "escape": '"', "multiLine": True} if format_name == "csv" else {}
        frame = self._session.read.load(
            directory, {"jsonl": "json", "lines": "text"}.get(format_name, format_name), **options
        )
        return frame.toArrow().to_pylist()


class Duckdb:
    def __init__(self, directory):
        settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
        self._connection = import_module("duckdb").connect(config=settings)

    def write_rows(self, rows, format_name, codec, directory, by):
        relation = self._connection.from_arrow(import_module("pyarrow").Table.from_pylist(rows))
        self._connection.register("rows", relation.limit(0) if codec == "empty" else relation)
        options = ["FORMAT " + ("json" if format_name == "jsonl" else format_name)]
        options += ["ARRAY true"] if format_name == "json" else []
        options += [] if codec in ("default", "empty") else [f"COMPRESSION {codec}"]
        options += [f"PARTITION_BY ({', '.join(by)})"] if by else []
        target = directory if by else get_file_path(directory, format_name, codec)
        self._connection.execute(f"COPY rows TO '{target}' ({', '.join(options)})")

    def read_rows(self, directory, format_name):
        # DuckDB guesses the quoting from the first files, which may have no quoted field.
        calls = {"jsonl": "read_json(?)", "csv": """read_csv(?, quote='"', escape='"')""", "parquet": "read_parquet(?)"}
        return (
            self._connection.execute(f"FROM {calls[format_name]}", [list_data_files(directory)])
            .to_arrow_table()
            .to_pylist()
        )


class Polars:
    def __init__(self, directory):
        self._polars = import_module("polars")

    def write_rows(self, rows, format_name, codec, directory, by):
        frame = self._polars.DataFrame(rows).head(0 if codec == "empty" else len(rows))
        options = {} if codec in ("default", "empty") else {"compression": codec}
        options |= {"partition_by": by} if by else {}
        write = getattr(frame, "write_ndjson" if format_name == "jsonl" else f"write_{format_name}")
        write(directory if by else get_file_path(directory, format_name, codec), **options)

    def read_rows(self, directory, format_name):
        options = {"hive_partitioning": True} if format_name == "parquet" else {}
        paths = list_data_files(directory)
        if format_name == "jsonl":  # Polars cannot infer types from an empty file, even one that it wrote.
            paths = list(filter(os.path.getsize, paths))
            if not paths:
                return []
        scan = getattr(self._polars, "scan_ndjson" if format_name == "jsonl" else f"scan_{format_name}")
        return scan(paths, **options).collect().to_arrow().to_pylist()


class Pandas:
    def __init__(self, directory):
        self._pandas = import_module("pandas")

    def write_rows(self, rows, format_name, codec, directory, by):
        frame = self._pandas.DataFrame(rows).head(0 if codec == "empty" else len(rows))
        options = {} if codec in ("default", "empty") else {"compression": codec}
        path = directory if by else get_file_path(directory, format_name, codec)
        if format_name == "parquet":
            frame.to_parquet(path, partition_cols=by or None, **options)
        elif format_name == "csv":
            frame.to_csv(path, **options)
        else:
            frame.to_json(path, orient="records", lines=format_name == "jsonl", **options)

    def read_rows(self, directory, format_name):
        pandas = self._pandas
        if format_name == "parquet":
            return import_module("pyarrow").table(pandas.read_parquet(directory, dtype_backend="pyarrow")).to_pylist()
        read_file = pandas.read_csv if format_name == "csv" else lambda path: pandas.read_json(path, lines=True)
        return [row for path in list_data_files(directory) for row in read_file(path).to_dict("records")]


def get_file_path(directory, format_name, codec):
    return directory / f"data.{format_name}{'' if format_name == 'parquet' else EXTENSIONS.get(codec, '')}"


def run_requests(engine_name, directory):
    engine = globals()[engine_name.capitalize()](directory)
    request = pickle.loads((directory / f"{engine_name}-request.pickle").read_bytes())
    results = {}
    for key, (method_name, *arguments) in request.items():
        try:
            results[key] = getattr(engine, method_name)(*arguments)
        except Exception as error:
            results[key] = f"{type(error).__name__}: {error}"[:1000]
    (directory / f"{engine_name}-results.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    run_requests(sys.argv[1], Path(sys.argv[2]))
