"""Small tools for the tests. Workers can import this quickly, as it does not import pytest."""

import importlib.util
import os
import time


def need(module):
    """Import a framework, or skip. CI names in GPUPOOL_TEST_REQUIRES those that must not be missing."""
    top = module.partition(".")[0]
    if top in os.environ.get("GPUPOOL_TEST_REQUIRES", "").split():
        return importlib.import_module(module)
    import pytest

    # Any folder imports as a namespace package, such as the build/ that `pip install .` leaves.
    if pytest.importorskip(top).__spec__.origin is None:
        pytest.skip(f"{top} is not installed")
    return pytest.importorskip(module)


def need_installed(module):
    """`need`, for a framework that only a script uses, and that is not to be imported here."""
    if importlib.util.find_spec(module) is None:
        need(module)


def wait_until(condition, seconds=20):
    """Return the condition's value as soon as it is true, and fail if it does not come true in time."""
    value = comes_true(condition, seconds)
    assert value, f"the condition was still false after {seconds} s"
    return value


def comes_true(condition, seconds):
    """Return the condition's value as soon as it is true, or its last value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return value


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def note(path, text):
    """Append a line to a file, atomically: a record of what ran that survives a kill."""
    with open(path, "a") as file:
        file.write(f"{text}\n")


def notes(path):
    try:
        with open(path) as file:
            return file.read().split()
    except FileNotFoundError:
        return []
