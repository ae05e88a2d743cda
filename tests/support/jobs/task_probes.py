"""Functions with which the operators of a test observe or disturb the task that runs them."""

import os
import re
import time
from pathlib import Path

BARRIER_TIMEOUT_SECONDS = 60


def wait_for_processes(directory, process_count, record):
    """Return `record` once `process_count` processes have called this function with `directory`."""
    Path(directory, str(os.getpid())).touch()
    deadline = time.monotonic() + BARRIER_TIMEOUT_SECONDS
    while len(os.listdir(directory)) < process_count:
        assert time.monotonic() < deadline, f"fewer than {process_count} tasks ran concurrently"
        time.sleep(0.01)
    return record


def log_call(path, record):
    """Append a byte to `path` and return `record`. Unlike a counter, this also counts discarded attempts."""
    with open(path, "ab") as file:
        file.write(b".")
    return record


def inject_fault(fault, bad_record, record):
    """Return `record`, unless it is `bad_record`. Then `fault` selects "raise", "crash" or "hang"."""
    if record == bad_record and fault == "crash":
        os.abort()
    while record == bad_record and fault == "hang":
        time.sleep(0.01)
    if record == bad_record:
        raise ValueError("injected error")
    return record


def get_peak_bytes():
    """Return the peak resident size of this process. `ru_maxrss` would include that of pytest before the exec."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
