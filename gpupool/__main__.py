"""The command line."""

from __future__ import annotations

import argparse
import sys

import gpupool
from gpupool._compat import run
from gpupool._options import WORKER_OPTION_NAMES, WorkerOptions
from gpupool._spawn import preloads


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpupool", description="multiprocessing for GPUs")
    parser.add_argument("--version", action="version", version=f"gpupool {gpupool.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    runner = commands.add_parser(
        "run",
        help="run a program with multiprocessing replaced by gpupool",
        usage="gpupool run [options] (script | -m module) [args ...]",
        description="Run a program with multiprocessing replaced by gpupool. The options are worker options.",
        allow_abbrev=False,
    )
    for name in sorted(WORKER_OPTION_NAMES - {"environ", "setup"}):
        runner.add_argument(*dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]), dest=name)
    runner.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    runner.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    examiner = commands.add_parser(
        "doctor",
        help="check this machine, and tell what workers would lack of a script",
        description=(
            "List the GPUs, frameworks and limits, and try a worker on each GPU. For a script, tell which lines of its "
            "top level reach workers, and where importing it starts CUDA. Exit with 1 on a problem."
        ),
        allow_abbrev=False,
    )
    examiner.add_argument("modules", nargs="*", metavar="module", help="a module or .py file to import, and so run")
    examiner.add_argument("--no-import", action="store_true", help="only read the files: run nothing, and try no GPU")
    return parser


def _run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        parser.error("run needs a script, or -m and a module")
    given = {name: value for name, value in vars(arguments).items() if name in WORKER_OPTION_NAMES}
    try:
        options = WorkerOptions().updated(given)
        gpupool.install(**given)
    except (ValueError, TypeError, ImportError) as error:
        parser.error(str(error))
    preloads.follow_imports(options, "inherit")
    (run.run_module if arguments.is_module else run.run_script)(program[0], program[1:])


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args(sys.argv[1:])
    if arguments.command == "doctor":
        from gpupool._doctor import report  # not at the top: `run` should load no more than the program needs

        if arguments.no_import and not arguments.modules:
            parser.error("--no-import needs a script to read")
        sys.exit(report.examine(arguments.modules, may_import=not arguments.no_import))
    _run(arguments, parser)


if __name__ == "__main__":
    main()
