"""The digests of a job's code, which its first plan task takes before any user function can have changed a value."""

import dataclasses
import hashlib
import locale
import os
import shlex
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum

import msgspec

from zmr.cache.load_effects import iter_load_effects
from zmr.cache.value_digests import UserCode
from zmr.code_package import module_state, process_state, state_digests
from zmr.fingerprint.dependencies import Dependency, DependencyType
from zmr.fingerprint.exclusions import is_excluded_variable
from zmr.fingerprint.recorder import DependencyRecorder
from zmr.graph import operators
from zmr.graph.stage import StageSpec
from zmr.model.jobs import CodePackage, JobSpec
from zmr.version import VERSION

ALL_CODE = ""
"""The name in `CodeSnapshot.definitions` of all the job's code and parameters."""
_IGNORED_FIELDS = {
    StageSpec: ("name", "upstream_stages", "output_index", "output_path", "declared_paths"),
    operators.Join: ("id",),
}


class CodeSnapshot(msgspec.Struct):
    """What the other tasks of a job need to compute cache keys, and to store and check dependencies."""

    object_digests: list[str]
    """In the order of `list_user_objects`."""
    settings_digest: str
    """Of everything that counts for all stages."""
    definitions: dict[str, str]
    """The digest of each user class by `module:name`, for the tasks that unpickle instances of it."""
    covered_modules: set[bytes]
    """The modules whose functions and values count by these digests, and not by their whole source."""
    is_seeded: bool
    """Whether a random number generator makes the results depend on the splits."""
    opaque_cause: str
    """If not empty, why some digests cover all of the job's code and parameters."""
    declared_dependencies: list[Dependency]
    """Those of every entry, although no task observes them."""


@dataclasses.dataclass(frozen=True)
class LoadedJob:
    """A job in the process that has just loaded it."""

    spec: JobSpec
    code: CodePackage
    stages: list[StageSpec]
    user_code: UserCode
    called_functions: Collection[tuple[str, str]]
    """The file name and the name of each function that ran while the job was loaded."""
    random_states: list[object]


def digest_data(value: object) -> str:
    """Return 32 hex digits for plain data."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def describe_structure(
    value: object, describe_object: Callable[[object], object], sources: list[operators.Source]
) -> object:
    """Return a stage or a part of one as plain data, without its position in the job or the identity of its input.

    Each function or other user object is replaced by the result of `describe_object`. The inputs go to `sources`.
    """

    def describe_item(item: object) -> object:
        if item is None or type(item) in (bool, int, float, str):
            return item
        if type(item) is tuple:
            return tuple(map(describe_item, item))
        match item:
            case operators.Origin():
                return "origin"
            case operators.FileSource() | operators.StageSource():
                sources.append(item)
                return describe_item(item.reader) if isinstance(item, operators.FileSource) else "stage"
            case operators.ItemSource() | operators.PersistedSource():
                return describe_object(item)
        if type(item).__module__.startswith("zmr.graph."):
            if isinstance(item, Enum):
                return item.name
            if dataclasses.is_dataclass(item):
                ignored_names = _IGNORED_FIELDS.get(type(item), ())
                names = [field.name for field in dataclasses.fields(item) if field.name not in ignored_names]
                return type(item).__name__, *(describe_item(getattr(item, name)) for name in names)
        return describe_object(item)

    return describe_item(value)


def list_user_objects(stages: list[StageSpec]) -> list[object]:
    """Return the functions, formats and items of `stages`, in an order that is the same in each process."""
    objects: list[object] = []
    describe_structure(tuple(stages), objects.append, [])
    return objects


def capture_snapshot(job: LoadedJob, recorder: DependencyRecorder) -> CodeSnapshot:
    """Return the digests of `job`. `recorder` has observed only its loading."""
    user_code = job.user_code
    modules = [item for item in recorder.list_dependencies() if item.type is DependencyType.MODULE]
    loaded_modules = {item: sys.modules.get(os.fsdecode(item.name)) for item in sorted(modules)}
    user_modules = {
        item: module
        for item, module in loaded_modules.items()
        if module and item.location.endswith(b".py") and user_code.has_module(module.__name__)
    }
    sources = [(item.name, item.digest) for item in user_modules]
    all_code = digest_data((sources, sorted(job.spec.params.items()), job.code.pickled_digest))
    opaque_causes: list[str] = []

    def digest_object(value: object, label: object) -> str:
        digest, opaque_cause = user_code.digest_value(value)
        if opaque_cause:
            opaque_causes.append(opaque_cause)
        return digest_data((digest, (all_code, label) if opaque_cause else None))

    objects = list_user_objects(job.stages)
    distinct_objects = {id(value): value for value in objects}
    digests = {key: digest_object(value, index) for index, (key, value) in enumerate(distinct_objects.items())}
    definitions = {ALL_CODE: all_code}
    script_modules = [sys.modules["__main__"]] if job.code.pickled else []
    for module in (*script_modules, *user_modules.values()):
        for name, value in list(vars(module).items()):
            if issubclass(type(value), type) and user_code.has_module(value.__module__):
                definitions[f"{module.__name__}:{name}"] = digest_object(value, name)
    effects = []
    for module in user_modules.values():
        for text, is_constant in iter_load_effects(module, job.called_functions, user_code):
            effects.append(text if is_constant else all_code)
            if not is_constant:
                opaque_causes.append(f"{module.__name__} may configure a library with {text.partition('(')[0]}")
    settings = digest_object(_list_process_state(job), "settings"), effects, _describe_environment(job, recorder)
    return CodeSnapshot(
        object_digests=[digests[id(value)] for value in objects],
        settings_digest=digest_data(settings),
        definitions=definitions,
        covered_modules={item.name for item in user_modules},
        is_seeded=bool(job.random_states),
        opaque_cause=next(iter(opaque_causes), ""),
        declared_dependencies=recorder.add_declared_dependencies(job.stages)
        + _list_command_files(job.stages, recorder),
    )


def _list_command_files(stages: list[StageSpec], recorder: DependencyRecorder) -> list[Dependency]:
    """Return the local files that the commands of `pipe` name, since the reads of a subprocess are not observed."""
    pipes = (item for stage in stages for item in stage.iter_operators() if isinstance(item, operators.Pipe))
    words = set()
    for argument in (argument for pipe in pipes for argument in pipe.command):
        words.add(argument)
        with suppress(ValueError):  # The argument of `sh -c` is a command line itself.
            words.update(shlex.split(argument))
    paths = sorted(word for word in words if os.path.isabs(word) and os.path.isfile(word))
    files = [Dependency(DependencyType.FILE, os.fsencode(path)) for path in paths]
    return [msgspec.structs.replace(file, digest=recorder.digester.compute_digest(file)) for file in files]


def _list_process_state(job: LoadedJob) -> list[object]:
    library_paths = [path for path in module_state.applied_paths if not job.user_code.has_module(path[0])]
    assignments = [(path, state_digests.get_attribute(path)) for path in library_paths]
    return [*process_state.iter_process_settings(), assignments, job.random_states]


def _describe_environment(job: LoadedJob, recorder: DependencyRecorder) -> object:
    """A library may read the variables that the submission or the job's code sets, which no dependency would show."""
    spec, code = job.spec, job.code
    names = {*spec.env, *map(os.fsdecode, spec.env_changes), *recorder.digester.list_changed_variables()}
    variables = [(name, os.environ.get(name)) for name in sorted(names) if not is_excluded_variable(name)]
    linked_files = sorted((name, code.module_origins[name]) for name in code.linked_files)
    return VERSION, sys.version, locale.getencoding(), time.tzname, time.timezone, variables, linked_files
