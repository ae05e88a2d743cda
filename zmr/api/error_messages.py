"""Rewrites the flags in zmr's error messages as keyword arguments, for errors that leave the Python API.

A message may quote records, paths and the user's exceptions, so a flag is rewritten only at the start of the message or
inside one of zmr's own phrases. A test checks that every phrase in the source is listed here.
"""

import dataclasses
import re

from msgspec.structs import replace

from zmr.config import RunOptions, get_public_name
from zmr.errors import ZmrError
from zmr.report import RESUME_SUGGESTION, JobFailed

_SETTINGS = {get_public_name(setting): setting for setting in dataclasses.fields(RunOptions)}
_FLAG_NAMES = "|".join(sorted(_SETTINGS, key=len, reverse=True))

_PHRASES = [
    "the job again with --resume",
    "was not created by zmr. Move it, or change --output",
    "cancel it, or change --output",
    ": change --output",
    "--overwrite to start a new run",
    "use --overwrite without --overwrite-partitions",
    "pass --overwrite with --overwrite-partitions",
    "--resume to continue it, or ",
    "add --overwrite to replace the output in it",
    "Add --overwrite to run the job again",
    "Rerun with --overwrite and without --resume",
    "not committed. Run it again with --overwrite",
    ": rerun with --resume",
    "or rerun that job with --overwrite",
    "Increase the limit and rerun with --resume",
    "contains only the files passed with --file",
    "Increase --memory, or use reduce or combine",
    "list(values)`, or increase --memory",
    "the bad records exceed --skip-bad-records ",
    "the number of bad records exceeds --skip-bad-records ",
    "the number of bad files exceeds --skip-bad-files ",
    "takes no --param. To accept parameters",
    "are not read unless --input gives them",
    "pass each current file as a separate --input",
    "To read it, pass it as a separate --input",
    "or another store for --output",
    "Set --scratch to a directory on a disk",
    "Remove it, or set --scratch",
    " for --scratch: ",
    "(see --task-timeout)",
    "runs in this Python: omit --python",
    "has no dashboard for --page",
]
_REWORDED_PHRASES = {
    RESUME_SUGGESTION: (
        "Completed work is kept. To continue the job, run it again with resume=True. "
        "To start from the beginning, use overwrite=True"
    ),
    "add: --resume --skip-bad-records 1": "add: resume=True, skip_bad_records=1",
    "requires --master. Omit both": "requires master. Omit both",
    "omit --input and --output": "omit input and output",
    "omit both --input and --output": "omit both input and output",
    "so --input and --output are required": "so input and output are required",
    "--input-prefix needs --input-list": "input_prefix needs input_list",
    "needs --input-prefix": "needs input_prefix",
    "its files with --input-list": "its files with zmr.InputList",
    "braces or --input-list": "braces or zmr.InputList",
    "an --input is empty": "an input is empty",
    "To read the existing parts, pass --input '": "To read the existing parts, pass input='",
    "the job needs --param ": "the job needs param ",
    "only a join takes --input ": "only a join takes input ",
    "this job joins --input ": "this job joins input ",
    "=PATH and --input ": "=PATH and input ",
}
_PHRASE = re.compile("|".join(map(re.escape, [*_REWORDED_PHRASES, *_PHRASES])))
_FLAG = re.compile(rf"--({_FLAG_NAMES})\b( $)?")
_LEADING_FLAG = re.compile(rf"^(?:--({_FLAG_NAMES})( (?=\d)|(?= ))|({_FLAG_NAMES})(?=: ))")


def replace_flags(message: str) -> str:
    """Return `message` with keyword arguments, such as `overwrite=True`, in place of the flags of `zmr submit`."""
    return _LEADING_FLAG.sub(_format_leading_flag, _PHRASE.sub(_rewrite_phrase, message))


def rewrite_error(error: ZmrError | KeyboardInterrupt) -> None:
    """Apply `replace_flags` to the message and the notes of `error`, but not to a user's traceback."""
    if isinstance(error, JobFailed) and (failure := error.report.failure):
        failure = replace(failure, message=replace_flags(failure.message), advice=replace_flags(failure.advice))
        error.report.failure, error.args = failure, (str(failure),)
    else:
        error.args = tuple(replace_flags(value) if isinstance(value, str) else value for value in error.args)
    if notes := getattr(error, "__notes__", None):
        error.__notes__ = list(map(replace_flags, notes))


def _rewrite_phrase(match: re.Match[str]) -> str:
    return _REWORDED_PHRASES.get(match[0]) or _FLAG.sub(_format_keyword, match[0])


def _format_keyword(match: re.Match[str]) -> str:
    """Return the keyword for a flag. A trailing space is part of `match`, so that the value follows the `=`."""
    return f"{match[1].replace('-', '_')}={'True' if _SETTINGS[match[1]].type is bool else ''}"


def _format_leading_flag(match: re.Match[str]) -> str:
    return (match[1] or match[3]).replace("-", "_") + ("=" if match[2] else "")
