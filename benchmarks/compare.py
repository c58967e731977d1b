"""Time this checkout against another commit, taking turns, and fail if anything is much slower."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

from benchmarks import workloads
from benchmarks.harness import medians

ROOT = pathlib.Path(__file__).parent.parent


class WorkloadFailed(Exception):
    pass


@contextlib.contextmanager
def timer(tree: str | pathlib.Path) -> Iterator[Callable[[str], float]]:
    """A process that runs our workloads on the gpupool in `tree`."""
    search = os.pathsep.join([str(tree), f"{tree}/backends", os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    command, environment = [sys.executable, workloads.__file__], {**os.environ, "PYTHONPATH": search}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def seconds(title: str) -> float:
            print(title, file=child.stdin, flush=True)
            if not (answer := child.stdout.readline()):
                raise WorkloadFailed
            return float(answer)

        yield seconds


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("other", help="a commit, or a folder that holds a checkout")
    parser.add_argument("-k", default="", help="only the workloads with this in their title")
    parser.add_argument("--rounds", type=int, default=11, help="how many turns each takes (default: 11)")
    limit = "the highest ratio of this checkout's time to the other's that passes (default: 1.1)"
    parser.add_argument("--limit", type=float, default=1.1, help=limit)
    arguments = parser.parse_args()
    if not (titles := [title for title in workloads.WORKLOADS if arguments.k in title]):
        parser.error(f"-k matches none of: {'; '.join(workloads.WORKLOADS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    slower = []
    with contextlib.ExitStack() as stack:
        tree = os.path.abspath(arguments.other)
        if not os.path.isdir(f"{tree}/gpupool"):
            tree = stack.enter_context(tempfile.TemporaryDirectory())
            archive = subprocess.run(["git", "archive", arguments.other], cwd=ROOT, stdout=subprocess.PIPE)
            if archive.returncode:
                parser.error(f"{arguments.other} is neither a commit nor a folder that holds a checkout of gpupool")
            subprocess.run(["tar", "-xC", tree], input=archive.stdout, check=True)
            if not os.path.isdir(f"{tree}/gpupool"):  # or the installed one would be timed
                parser.error(f"{arguments.other} has no gpupool package")
        timers = {"here": stack.enter_context(timer(ROOT)), "there": stack.enter_context(timer(tree))}
        print(f"{'':40}{'here':>10}{arguments.other[-10:]:>12}   ratio")
        for title in titles:
            turns = {name: functools.partial(seconds, title) for name, seconds in timers.items()}
            try:
                here, there = medians(turns, arguments.rounds).values()
            except WorkloadFailed:
                parser.error(f"{title!r} failed, as the traceback above shows. Choose other workloads with -k.")
            if here / there > arguments.limit:
                slower.append(title)
            print(f"{title:40}{here * 1e3:7.1f} ms{there * 1e3:9.1f} ms{here / there:8.2f}", flush=True)
    if slower:
        print(f"Over the limit of {arguments.limit:g}: {'; '.join(slower)}")
    return int(bool(slower))


if __name__ == "__main__":
    sys.exit(main())
