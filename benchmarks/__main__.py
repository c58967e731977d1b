"""Run the suites, each in an interpreter of its own. A suite is a `bench_NAME.py` with `rows(quick)`."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import pathlib
import subprocess
import sys

SUITES = sorted(path.stem.removeprefix("bench_") for path in pathlib.Path(__file__).parent.glob("bench_*.py"))


def run_suite(name: str, quick: bool, record: str | None) -> None:
    print(f"## {name}", flush=True)
    try:
        suite = importlib.import_module(f"benchmarks.bench_{name}")
    except ModuleNotFoundError as error:
        print(f"skipped: it needs {error.name}")
        return
    for row in suite.rows(quick):
        print(row, flush=True)
        if record:
            with open(record, "a") as file:
                print(json.dumps({"suite": name, **dataclasses.asdict(row)}), file=file)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Medians, from one run.")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="small sizes, only to see that it all runs")
    parser.add_argument("--json", metavar="FILE", help="also append each row to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite called {', '.join(unknown)}: choose from {', '.join(SUITES)}")
    if arguments.json:
        try:
            pathlib.Path(arguments.json).open("a").close()
        except OSError as error:
            parser.error(f"--json cannot write {arguments.json}: {error.strerror}")
    if len(arguments.suites) == 1:
        run_suite(arguments.suites[0], arguments.quick, arguments.json)
        return 0
    flags = ["--quick"] * arguments.quick + (["--json", arguments.json] if arguments.json else [])
    return max(subprocess.call([sys.executable, "-m", "benchmarks", s, *flags]) for s in arguments.suites or SUITES)


if __name__ == "__main__":
    sys.exit(main())
