"""Writes the golden files of the installed zmr: python -m tests.compatibility.write_golden_files DIRECTORY

Run it once for each release. `_SUCCESS` records the directory's path and the user, so choose neutral ones.
"""

import json
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import zmr
from tests.compatibility.golden_records import OUTPUTS, write_shuffled_keys
from tests.compatibility.public_names import COLLECTORS


def write_outputs(directory):
    seed = directory / "seed.txt"
    seed.write_text("seed\n")
    with zmr.Cluster(slots=1) as cluster:
        for name, (writer, records) in OUTPUTS.items():
            job = zmr.Job(map=lambda _: records, reducers=0, write=writer)
            cluster.run(job, input=seed, output=directory / "outputs" / name)
        job = zmr.Job(map=lambda _: [zmr.position()], reducers=0, write="zmr")
        cluster.run(job, input=seed, output=directory / "positions")
        write_shuffled_keys(cluster, seed, directory / "shuffled")
    seed.unlink()


def write_key_templates(directory):
    """Store the layout of each key file, with placeholders for the keys."""
    with tempfile.TemporaryDirectory() as key_directory:
        subprocess.run([Path(sys.executable).parent / "zmr", "keygen", key_directory], check=True)
        for path in Path(key_directory).iterdir():
            text = path.read_text()
            key = tomllib.loads(text)
            for name, value in {"secret": key["secret"], **key["public"]}.items():
                text = text.replace(value, f"{{{name}}}")
            (directory / f"{path.name}.template").write_text(text)


def write_settings(directory):
    """Store the sample settings files, with every setting enabled."""
    for path in (Path(zmr.__file__).parents[1] / "configs").glob("*.toml"):
        settings = re.findall(r"^(?:# )?([a-z-]+ = .*\n)", path.read_text(), re.MULTILINE)
        (directory / path.name).write_text("".join(settings))


if __name__ == "__main__":
    golden_directory = Path(sys.argv[1])
    golden_directory.mkdir(parents=True)
    write_outputs(golden_directory)
    write_key_templates(golden_directory)
    write_settings(golden_directory)
    names = {category: sorted(list_names()) for category, list_names in COLLECTORS.items()}
    (golden_directory / "public_names.json").write_text(json.dumps(names, indent=1) + "\n")
