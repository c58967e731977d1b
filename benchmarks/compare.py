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


@contextlib.contextmanager
def timer(tree: str | pathlib.Path) -> Iterator[Callable[[str], float]]:
    """A process that runs our workloads on the gpupool in `tree`."""
    search = os.pathsep.join([str(tree), f"{tree}/backends", os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    command, environment = [sys.executable, workloads.__file__], {**os.environ, "PYTHONPATH": search}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def seconds(title: str) -> float:
            print(title, file=child.stdin, flush=True)
            return float(child.stdout.readline())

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
    with contextlib.ExitStack() as stack:
        tree = os.path.abspath(arguments.other)
        if not os.path.isdir(f"{tree}/gpupool"):
            tree = stack.enter_context(tempfile.TemporaryDirectory())
            archive = subprocess.check_output(["git", "archive", arguments.other], cwd=ROOT)
            subprocess.run(["tar", "-xC", tree], input=archive, check=True)
        timers = {"here": stack.enter_context(timer(ROOT)), "there": stack.enter_context(timer(tree))}
        worst = 0.0
        print(f"{'':40}{'here':>10}{arguments.other[-10:]:>12}   ratio")
        for title in titles:
            here, there = medians(
                {k: functools.partial(t, title) for k, t in timers.items()}, arguments.rounds
            ).values()
            worst = max(worst, here / there)
            print(f"{title:40}{here * 1e3:7.1f} ms{there * 1e3:9.1f} ms{here / there:8.2f}", flush=True)
    return int(worst > arguments.limit)


if __name__ == "__main__":
    sys.exit(main())
