"""The fingerprint of a job, and what differs between it and that of an earlier run."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from zmr.fingerprint.dependencies import Dependency, DependencyType, find_changes, format_dependencies
from zmr.fingerprint.exclusions import is_credential_variable
from zmr.model.jobs import JobSpec

_VERSION = "v2"
"""Changes whenever a digest is computed differently."""
_COMPONENTS = ("code", "parameters", "input")
_CODE_TYPES = (DependencyType.MODULE, DependencyType.PACKAGE, DependencyType.PACKAGED_FILE)


@dataclass(frozen=True)
class JobFingerprint:
    """The part of the fingerprint that is known before a job runs, and a function to check the dependencies."""

    text: str
    """The version and a digest of each component, joined by dashes."""
    key: bytes
    """Derived from the input listing, so a reader of the output who cannot list the input does not have it."""
    compute_digest: Callable[[Dependency], str]

    def derive_for_output(self, output_index: int) -> JobFingerprint:
        """Return the fingerprint of one output. Each has its own, so that `--resume` cannot confuse two of them."""
        if not output_index:
            return self
        version, code_digest, *digests = self.text.split("-")
        return replace(self, text="-".join((version, digest_value((code_digest, output_index)), *digests)))

    def describe_changes(self, previous_text: str, load_dependencies: Callable[[], list[Dependency] | None]) -> str:
        """Return why the output of the run with the fingerprint `previous_text` cannot be reused, or "" if it can."""
        version, *previous_digests = previous_text.split("-")
        if version != _VERSION:
            return "another version of zmr ran it, so its fingerprint cannot be compared"
        digest_pairs = zip(_COMPONENTS, previous_digests, self.text.split("-")[1:], strict=False)
        components = {name for name, previous, current in digest_pairs if previous != current}
        changes: list[Dependency] = []
        if "input" in components:
            components.discard("parameters")  # Their digest has another key now, as do the dependencies.
        elif (dependencies := load_dependencies()) is None:
            return "its record of dependencies is corrupt"
        else:
            changes = find_changes(dependencies, self.compute_digest)
        if any(change.type in _CODE_TYPES for change in changes):
            components.add("code")
        subject = " and ".join(name for name in _COMPONENTS if name in components)
        if changes:
            return f"its {subject or 'dependencies'} changed ({format_dependencies(changes)})"
        return f"its {subject} changed" if subject else ""


def compute_fingerprint(
    spec: JobSpec, input_files: Sequence[object], compute_digest: Callable[[Dependency], str]
) -> JobFingerprint:
    """Return the fingerprint of the job `spec` on `input_files`, each of which is identified by plain data."""
    key = hashlib.sha256(msgspec.msgpack.encode(input_files)).digest()
    variables = sorted((name, value) for name, value in spec.env.items() if not is_credential_variable(name))
    parameters: tuple[object, ...] = sorted(spec.params.items()), spec.reducers, variables, sorted(spec.depends_on)
    if spec.overwrite_partitions:  # A resumed commit must retain the same files as the interrupted one.
        parameters += ("overwrite_partitions",)
    digests = digest_value(spec.code_digest), digest_value(parameters, key), digest_value("input", key)
    return JobFingerprint("-".join((_VERSION, *digests)), key, compute_digest)


def digest_value(value: object, key: bytes = b"") -> str:
    """Return 16 hex digits for plain data. A `key` prevents them from confirming a guess at `value`."""
    return hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=8, key=key).hexdigest()
