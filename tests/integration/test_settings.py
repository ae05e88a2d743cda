"""Settings from flags, environment variables and the TOML file."""

import dataclasses
import json

import pytest

import zmr
from tests.integration import WORD_COUNT
from tests.support.cluster import run_zmr, write_file
from zmr.api.keywords import ClusterKeywords, JobKeywords, RunKeywords
from zmr.config import ClusterOptions, JobOptions, RunOptions, get_public_name
from zmr.protocol.keys import read_key, write_keys


def test_settings_file_accepts_tables_and_settings_named_like_commands(tmp_path, paths):
    source = """
        import os, zmr
        def job(minimum: int = 0, ratio: float = 0, names: list[str] = []):
            return zmr.Job(map=lambda _: [[minimum, ratio, names, os.environ["USER_NAME"]]], reducers=0)
    """
    settings = 'page = true\nrack = "a"\n[param]\nminimum = 3\nratio = 0.5\nnames = ["a"]\n[env]\nUSER_NAME = "me"\n'

    arguments = "submit", write_file(tmp_path / "job.py", source), "--config", write_file(tmp_path / "c.toml", settings)

    assert "status page: " in run_zmr(*arguments, **paths).stderr
    assert next(zmr.read(paths["output"])) == [3, 0.5, ["a"], "me"]
    run_zmr(*arguments, param="minimum=4", env="OTHER=1", overwrite=True, **paths)
    assert next(zmr.read(paths["output"])) == [4, 0.5, ["a"], "me"]


@pytest.mark.parametrize(
    ("job", "settings", "expected_bytes"),
    [(WORD_COUNT, 'input = ["a=x", "y"]', 4), ("join.py", '[input]\na = ["x", "y"]\nb = "y"', 5)],
)
def test_input_flag_replaces_an_input_list_but_only_one_entry_of_a_table(tmp_path, job, settings, expected_bytes):
    for name, length in {"x": 1, "y": 2, "z": 2, "b=z": 4, "a=x": 8}.items():
        write_file(tmp_path / name, "." * length)
    write_file(tmp_path / "join.py", "import zmr\njob = zmr.Job(map={'a': None, 'b': None})")

    plan = run_zmr("plan", job, config=write_file(tmp_path / "c.toml", settings), input="b=z", json=True, cwd=tmp_path)

    assert json.loads(plan.stdout)["input_bytes"] == expected_bytes


@pytest.mark.parametrize(
    ("line", "message"), [("reducer = 3", "Did you mean reducers?"), ("[memory]\nmap = 1", "memory in ")]
)
def test_setting_that_would_be_ignored_is_rejected(tmp_path, paths, line, message):
    result = run_zmr("submit", WORD_COUNT, config=write_file(tmp_path / "c.toml", line), exit_status=2, **paths)

    assert message in result.stderr


def test_key_path_expands_the_home_directory(tmp_path, monkeypatch):
    write_keys(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    assert read_key("~/client.key", "client").role == "client"


def test_env_flag_with_only_a_name_passes_the_current_value(tmp_path, paths):
    job = write_file(
        tmp_path / "job.py", "import os, zmr\njob = zmr.Job(map=lambda _: [os.environ['SECRET']], reducers=0)"
    )

    assert "a set variable" in run_zmr("submit", job, env="SECRET", exit_status=2, **paths).stderr
    run_zmr("submit", job, env="SECRET", environment={"SECRET": "secret-value"}, **paths)

    assert next(zmr.read(paths["output"])) == "secret-value"


@pytest.mark.parametrize(
    ("keywords_class", "options_class"),
    [(ClusterKeywords, ClusterOptions), (JobKeywords, JobOptions), (RunKeywords, RunOptions)],
)
def test_typed_keywords_match_the_public_names_of_the_options(keywords_class, options_class):
    public_names = {get_public_name(field).replace("-", "_") for field in dataclasses.fields(options_class)}

    assert keywords_class.__annotations__.keys() == public_names


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"split_size": "4B"}, ""),
        ({"environment": {"ZMR_SPLIT_SIZE": "4B"}}, ""),
        ({}, 'split-size = "4B"'),
        ({}, "split_size = 4"),
    ],
)
def test_size_is_parsed_from_a_flag_a_variable_and_the_settings_file(tmp_path, paths, options, line):
    result = run_zmr("plan", WORD_COUNT, config=write_file(tmp_path / "c.toml", line), json=True, **paths, **options)

    assert json.loads(result.stdout)["maps"] == 2


def test_help_shows_defaults_with_their_units():
    help_text = run_zmr("submit", "--help", environment={"COLUMNS": "200"}).stdout

    assert "[default: 512MB]" in help_text
    assert "[default: 10m]" in help_text
