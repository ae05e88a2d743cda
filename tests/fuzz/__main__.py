"""Run one fuzz target under atheris, guided by the coverage of zmr."""

import sys
from importlib import import_module
from pathlib import Path

import atheris

from tests.fuzz import TARGETS

if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
    sys.exit(f"usage: scripts/fuzz {'|'.join(TARGETS)} SECONDS [FAILING_INPUT | LIBFUZZER_FLAG ...]")
target_name, seconds, *extra_arguments = sys.argv[1:]
artifact_directory = Path("build/fuzz")
artifact_directory.mkdir(parents=True, exist_ok=True)

with atheris.instrument_imports(include=["zmr"]):
    target = import_module(f"tests.fuzz.{target_name}")
    for first_byte in range(8):  # Triggers zmr's lazy imports, so that they are instrumented too.
        target.fuzz_input(bytes([first_byte]))

artifact_prefix = f"{artifact_directory}/{target_name}-"
flags = [f"-max_total_time={seconds}", "-max_len=256", "-len_control=0", f"-artifact_prefix={artifact_prefix}"]
atheris.Setup([target_name, *flags, *extra_arguments], target.fuzz_input)
atheris.Fuzz()
