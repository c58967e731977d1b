"""A new child, from the fork to the user's code: take on the parent's state, pin, start CUDA, and run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import multiprocessing.process
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from gpupool import _identity, _registry
from gpupool._backend import Backend
from gpupool._compat import processes, registries, tracker
from gpupool._compat.processes import CleanProcess
from gpupool._devices import exclusive, inventory
from gpupool._ipc.channel import Channel, Kind
from gpupool._ipc.descriptors import Descriptor
from gpupool._script import import_hook, state
from gpupool._script.module_versions import UsersModules
from gpupool._serialize import notices
from gpupool._serialize.bundles import Bundle
from gpupool._spawn import relay, signals, slow_imports, stack_dumps, title
from gpupool._spawn.child import semaphore_prefix
from gpupool._spawn.frameworks import Frameworks, Plan
from gpupool._spawn.inheritance import InheritedState
from gpupool._spawn.runtime import Runtime


class Plugins(NamedTuple):
    """What a child takes from the user's process, even by way of a cluster's node."""

    backends: list[Backend]
    named: Backend | None
    settings: dict[str, Any]
    hooks: list[Callable[[], object]]
    script_state: state.ScriptState


@dataclasses.dataclass
class Setup:
    """The first message to a child. Only the two bundles can refer to code that is not gpupool's."""

    inherited: InheritedState
    identity: _identity.Identity
    plan: Plan
    serializer: str
    parent: tuple[int, str]
    process_identity: tuple[int, ...]
    authkey: bytes
    semaphore_prefix: str
    resource_tracker: Descriptor
    crash_log: Descriptor | None
    """Only a worker has one."""
    ignored_signals: list[int]
    inventories: dict[Any, Any]
    hidden_gpus: set[str]
    redirected_streams: list[str]
    log_levels: relay.LogLevels
    users_modules: UsersModules
    reports_imports: bool
    times_imports: bool
    plugins: Bundle
    """A `Plugins`."""
    body: Bundle
    """A Process object or, for a worker, a function and the arguments to pass it after the `Runtime`."""


def _take_place(setup: Setup, set_by_imports: dict[str, str]) -> None:
    setup.inherited.apply(set_by_imports)
    if setup.crash_log:
        signals.set_for_worker(setup.parent[0])
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # a preloaded MXNet would turn it into exit code 255
        stack_dumps.enable(setup.crash_log.detach())
        title.set_for_worker(setup.identity.index, setup.parent[0])
    else:
        signals.set_for_process(setup.ignored_signals)
    _identity.this = setup.identity
    inventory.inventories.update(setup.inventories)
    inventory.hidden.update(setup.hidden_gpus)
    tracker.adopt(setup.resource_tracker.detach())
    current = multiprocessing.current_process()
    current.authkey = setup.authkey
    processes.set_semaphore_prefix(current, setup.semaphore_prefix)
    processes.set_semaphore_prefix(current, semaphore_prefix(os.getpid()))  # which builds on the parent's


def _start_frameworks(setup: Setup, runtime: Runtime) -> None:
    relay.forward_streams(runtime.channel, setup.redirected_streams)
    runtime.logs.apply(setup.log_levels)
    if setup.crash_log:  # a worker, whose parent reads its channel
        notices.warn = lambda text: runtime.channel.send(Kind.NOTICE, text)
    setup.users_modules.install()
    slow_imports.keep_random_state()
    import_hook.after("transformers.modeling_utils", registries.register_unpickled_models)
    if setup.reports_imports:
        sys.meta_path.insert(0, slow_imports.VettedImportWatch(runtime.channel))
    if setup.times_imports:
        sys.meta_path.insert(0, slow_imports.SlowImportWatch(runtime.channel, setup.plan.preload))
    backends, named, settings, hooks, script_state = setup.plugins.open()
    _registry.adopt([*backends, named] if named else backends)
    _identity.this = dataclasses.replace(setup.identity, backend=named)
    for hook in hooks:
        hook()
    notify = functools.partial(runtime.channel.send, Kind.NOTICE)
    runtime.frameworks = Frameworks(setup.plan, settings, notify)
    if setup.crash_log:
        runtime.frameworks.check_driver_too()
    with state.applying(script_state, notify, functools.partial(runtime.channel.send, Kind.LOG)):
        runtime.frameworks.start()


def _worker_process(setups: list[Setup], runtime: Runtime) -> CleanProcess:
    def load() -> tuple[Callable[..., object], tuple[Any, ...]]:
        setup = setups.pop()
        _start_frameworks(setup, runtime)
        runtime.body_definitions = setup.body.ids_by_key()
        main, arguments = setup.body.open(runtime.cache)
        return main, arguments

    def run() -> None:
        try:
            main, arguments = load()
            main(runtime, *arguments)
        except BaseException as error:
            if not runtime.is_starting:
                raise
            state.note_losses(error)
            runtime.report_start_failure(error)
            sys.exit(1)

    identity = setups[0].process_identity
    process = CleanProcess(target=run, name=f"GpupoolWorker-{':'.join(map(str, identity))}")
    processes.set_lineage(process, identity, setups[0].parent)
    return process


def _add_note_to_failure(process: Any) -> None:
    run = process.run

    def run_with_note() -> None:
        del process.run
        try:
            run()
        except Exception as error:
            state.note_losses(error)
            raise

    process.run = run_with_note


def _users_process(setup: Setup, runtime: Runtime) -> CleanProcess:
    prefix = processes.semaphore_prefix()
    _start_frameworks(setup, runtime)
    process = setup.body.open()
    processes.set_semaphore_prefix(process, prefix)
    _add_note_to_failure(process)
    return process  # type: ignore[no-any-return]


def _main(sock: socket.socket, set_by_imports: dict[str, str]) -> int:
    channel = Channel(sock)
    # Popped when used: the message holds descriptors, and the user's pipes must see end-of-file without it.
    setups: list[Setup] = [channel.receive()[1]]
    _take_place(setups[0], set_by_imports)
    runtime = Runtime(channel, setups[0].serializer)
    is_worker = setups[0].crash_log is not None
    # What parent_process() waits on. A worker's channel has traffic, and it dies with its parent anyway.
    parent_sentinel = os.pipe()[0] if is_worker else channel.fileno()
    process: Any = _worker_process(setups, runtime) if is_worker else _users_process(setups.pop(), runtime)
    exitcode = processes.run_as_current(process, parent_sentinel)
    if exitcode and not is_worker and (advice := exclusive.advice()):
        print(f"gpupool: {advice}", file=sys.stderr)
    return exitcode


def run(sock: socket.socket, set_by_imports: dict[str, str]) -> NoReturn:
    exitcode = 1
    try:
        exitcode = _main(sock, set_by_imports)
        processes.run_exit_handlers()
    except EOFError:  # the parent gave up before it had sent the set-up
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(BaseException):
            processes.flush_standard_streams()
        os._exit(exitcode & 0xFF)
