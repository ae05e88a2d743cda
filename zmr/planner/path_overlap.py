"""Detects an output directory that overlaps an input or another output."""

from collections.abc import Sequence
from itertools import permutations

from zmr.errors import UsageError
from zmr.storage import get_store


def reject_overlapping_outputs(outputs: Sequence[str]) -> None:
    """Raise `UsageError` if two of a job's `outputs` are the same directory, or one is inside another."""
    real_paths = [(output, resolve_output(output)) for output in outputs]
    for (output, real_path), (other_output, other_real_path) in permutations(real_paths, 2):
        if output == other_output:
            raise UsageError(f"the job writes to {output} twice: give each output its own directory")
        if is_within(real_path, other_real_path):
            relation = "the same directory as" if real_path == other_real_path else "inside"
            raise UsageError(f"the output {output} is {relation} the output {other_output}: change one of them")


def resolve_output(output: str) -> str:
    """Return the real path of the directory `output`."""
    return get_store(output).resolve_links(output.rstrip("/") or output)


def make_overlap_error(output: str, input_path: str) -> UsageError:
    """Return the error for an `output` that contains `input_path`, or is inside it."""
    return UsageError(f"the output {output.rstrip('/')} overlaps the input {input_path}: change --output")


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory`, or is below it."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")
