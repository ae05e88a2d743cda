"""Ends the leases of a job that does not commit, and retries an operation whose fence was deleted."""

from collections.abc import Callable
from contextlib import ExitStack

from zmr.commit.lease import Lease, LeaseManager
from zmr.errors import ZmrError
from zmr.storage.retry import iter_backoff

_MAX_ATTEMPTS = 6
_INITIAL_DELAY_SECONDS = 0.01


def release_leases(first_output: LeaseManager, *, keep_work: bool) -> None:
    """End each lease that the job holds, and delete its temporary files unless `--resume` can use them."""
    retry_if_fenced(first_output, lambda: _try_release_leases(first_output, keep_work))
    first_output.close()


def retry_if_fenced[Result](first_output: LeaseManager, operation: Callable[[], Result]) -> Result:
    """Call `operation` until it does not raise `FileNotFoundError`."""
    for _ in iter_backoff(_MAX_ATTEMPTS, _INITIAL_DELAY_SECONDS):
        try:
            return operation()
        except FileNotFoundError as error:  # The fence was deleted, perhaps by an attempt that was presumed dead.
            last_error = error
        first_output.close()
    directories = ", ".join(leases.output_directory for leases in first_output.all_outputs)
    raise ZmrError(f"cannot finalize {directories} after {_MAX_ATTEMPTS} attempts: {last_error}")


def _try_release_leases(first_output: LeaseManager, keep_work: bool) -> None:
    own_leases: list[tuple[LeaseManager, Lease]] = []
    errors: list[OSError | ZmrError] = []
    for leases in first_output.all_outputs:
        try:
            lease = leases.find_current_lease()
            if lease and (lease.is_held_by(leases.spec) or lease.is_inherited_by(leases.spec)):
                leases.end_lease(lease)
                own_leases.append((leases, lease))
        except (OSError, ZmrError) as error:  # An unusable store must not keep the other outputs leased.
            errors.append(error)
    if own_leases:
        with ExitStack() as stack:
            fences = [(leases, stack.enter_context(leases.open_fence(lease))) for leases, lease in own_leases]
            # A job that is cancelled during its first plan has not told the master that it resumed an earlier run.
            keep_work |= any(lease.is_resumed or leases.read_written_names() for leases, lease in own_leases)
            keep_work = keep_work and not first_output.find_committed_report()
            for leases, fence in reversed(fences):
                # No later run has the path of a work output, but `zmr replay` reads the first output.
                if not keep_work or (leases.output_index and leases.output_index in leases.spec.work_outputs):
                    leases.release_lease(fence)
    for leases, lease in own_leases:
        if lease.created_directory:
            leases.store.delete_if_empty(leases.output_directory)
    if errors:
        raise errors[0]
