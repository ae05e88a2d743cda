"""The process-wide settings that a script has changed, which a task process would not inherit."""

import functools
import importlib
import locale
import sys
from collections.abc import Iterator
from types import ModuleType

from zmr.code_package.pickling import DeferredCall

_DEFAULT_RECURSION_LIMIT = 1000
_DEFAULT_NUMPY_ERROR_MODES = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}


def iter_process_settings() -> Iterator[DeferredCall]:
    """Yield a call for each setting that affects results and differs from its default."""
    if decimal := _get_loaded_module("decimal"):
        context = decimal.getcontext().copy()
        context.clear_flags()
        default = decimal.Context(28, decimal.ROUND_HALF_EVEN, -999999, 999999, 1, 0, [], None)
        if repr(context) != repr(default):
            yield DeferredCall(decimal.setcontext, context)
    if (numpy := _get_loaded_module("numpy")) and (modes := numpy.geterr()) != _DEFAULT_NUMPY_ERROR_MODES:
        yield DeferredCall(functools.partial(numpy.seterr, **modes))
    for category in (locale.LC_COLLATE, locale.LC_MONETARY, locale.LC_NUMERIC, locale.LC_TIME):
        if (name := locale.setlocale(category)) != "C":
            yield DeferredCall(locale.setlocale, category, name)
    if sys.get_int_max_str_digits() != sys.int_info.default_max_str_digits:
        yield DeferredCall(sys.set_int_max_str_digits, sys.get_int_max_str_digits())
    if sys.getrecursionlimit() > _DEFAULT_RECURSION_LIMIT:
        yield DeferredCall(sys.setrecursionlimit, sys.getrecursionlimit())


def _get_loaded_module(name: str) -> ModuleType | None:
    """Use `import_module`, which waits if an embedded cluster's thread is still importing the module."""
    return importlib.import_module(name) if name in sys.modules else None
