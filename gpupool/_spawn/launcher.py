"""The one way in which a child is started, the first time and every time after."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing.process
import os
import resource
from collections.abc import Callable, Sequence
from typing import Any

from gpupool import _identity, _registry
from gpupool._backend import Backend
from gpupool._compat import processes, tracker
from gpupool._compat.interpreter import present_environment
from gpupool._devices import exclusive, inventory, placement
from gpupool._devices.inventory import VISIBILITY, Device
from gpupool._ipc import descriptors
from gpupool._ipc.channel import Kind
from gpupool._options import WorkerOptions
from gpupool._script import state
from gpupool._script.module_versions import UsersModules
from gpupool._serialize.bundles import Pickled
from gpupool._serialize.packer import Reach
from gpupool._spawn import cores, preloads, relay, servers, signals
from gpupool._spawn.boot import Plugins, Setup
from gpupool._spawn.child import Child, start_error, workers_on
from gpupool._spawn.frameworks import Plan
from gpupool._spawn.hooks import start_hooks
from gpupool._spawn.inheritance import InheritedState
from gpupool._spawn.slow_imports import SharedImports

_DESCRIPTORS_PER_WORKER = 12  # held here or in transit


def plugins_for(options: WorkerOptions, reach: Reach = Reach.CHANNEL) -> Plugins:
    settings = {backend.name: backend.capture_settings() for backend in _registry.in_use()}
    return Plugins(_registry.known(), options.backend, settings, start_hooks, state.capture(options, reach))


def _allow_descriptors(workers: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = workers * _DESCRIPTORS_PER_WORKER + 512
    if workers > 32 and soft < wanted:  # the usual 1024 would not do for a worker on each of 128 cores
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))


class Launcher:
    """Starts the `count` workers of a pool, a loader or a vector env, or one Process."""

    def __init__(
        self,
        options: WorkerOptions,
        count: int | None,
        *,
        default_devices: str,
        default_threads: int | str | None,
        hooks: Sequence[Callable[[], object]] = (),
        capture: bool = True,
        shares_imports: bool = False,
        modules_as_imported: bool = False,
    ) -> None:
        """`count` defaults as a pool's does. `default_threads` may be "share", or None for no limit.

        `hooks` are called in each of these children, after `start_hooks`. Without `capture`, the caller must call
        that method before `start`. With `shares_imports`, replacements start faster (see `slow_imports`). With
        `modules_as_imported`, children run this process's version of a module whose file has been edited.
        """
        self.options, self._hooks = options, hooks
        self._requested: dict[int, tuple[Child, Sequence[Device]]] = {}
        self._shared_imports = SharedImports(options) if shares_imports else None
        self._has_started: set[int] = set()
        self._modules_as_imported = modules_as_imported
        threads = options.threads or default_threads
        preloads.start_server(options)  # to overlap the search for GPUs
        try:
            self.placement = placement.Placement(options, default_devices)
        except OSError as error:
            raise start_error(error) from error
        self.count = count or cores.default_workers(options, self.placement)
        self.threads = max(1, cores.usable_cores() // self.count) if isinstance(threads, str) else threads
        self.levels = relay.LevelWatch()
        self.imports = preloads.imports_for(options, self.threads)
        _allow_descriptors(self.count)
        chosen = (backend.current_gpu() for backend in _registry.in_use()) if self.placement.inherits else ()
        self._current_gpu = placement.inherited_index(next(filter(None, chosen), 0))
        self._check_placement()
        if capture:
            self.capture()

    def capture(self) -> None:
        """Read what every child takes from the script, as of now."""
        options = self.options
        try:
            self._users_modules = UsersModules.capture(as_imported=self._modules_as_imported)
        except OSError as error:
            raise start_error(error) from error
        plugins = plugins_for(options)._replace(hooks=[*start_hooks, *self._hooks])
        self.script_state = plugins.script_state
        self._plugins = Pickled(plugins, {"backends": plugins}, options.serializer)

    def use_branch(self, plan: bytes) -> None:
        """Fork children from a server that has followed this `branch.Plan`."""
        self.imports = dataclasses.replace(self.imports, branch=plan)

    def prepare_branch(self, plan: bytes) -> None:
        """Start that server for a later launcher, without waiting."""
        with contextlib.suppress(OSError):
            servers.get(dataclasses.replace(self.imports, branch=plan), self.options.environ)

    def note_import(self, is_shareable: bool) -> None:
        """A worker is importing a vetted package. With no core to spare, its branch waits for the first replacement."""
        if self._shared_imports is not None:
            self._shared_imports.note(is_shareable)
            if self.count < cores.usable_cores() and (plan := self._shared_plan()):
                self.prepare_branch(plan)

    def _shared_plan(self) -> bytes | None:
        if not self._shared_imports:
            return None
        environment = {**present_environment(), **self.options.environ}
        limits = cores.thread_variables(self.threads, environment) if self.threads else {}
        return self._shared_imports.plan(environment | limits)

    def _check_placement(self) -> None:
        """Fail now, and not in some worker, if the GPUs cannot hold these workers."""
        self.placement.check_room(self.count)
        backend = self.options.backend
        starts_cuda = backend is not None and type(backend).start is not Backend.start
        for index in range(min(self.count, len(self.placement.groups) or 1)):
            self._memory_fraction(self.gpus_of(index))
            if starts_cuda:
                exclusive.check_sharing(self.gpus_of(index), min(self.count, self._workers_on_gpu(index)))

    def gpus_of(self, index: int) -> tuple[Device, ...]:
        """The GPUs that worker `index` is pinned to."""
        return self.placement.gpus_of(index)

    def least_used_gpus(self) -> tuple[Device, ...]:
        return min(self.placement.groups, key=lambda group: sum(workers_on[g.uuid] for g in group), default=())

    def visible_uuids(self, pinned: Sequence[Device]) -> set[str] | None:
        """What a child with these GPUs can see. None means whatever we can."""
        return None if self.placement.inherits else {gpu.uuid for gpu in pinned}

    def _reachable(self, pinned: Sequence[Device]) -> Sequence[Device]:
        # Listing the GPUs takes a moment, so an inheriting child that has no use for them is spared it.
        asks = self.options.backend or self.options.gpu_memory or inventory.inventories
        return inventory.allowed() if self.placement.inherits and asks else pinned

    def _memory_fraction(self, pinned: Sequence[Device]) -> float | None:
        cap = self.options.gpu_memory
        if cap is None or not (gpus := self._reachable(pinned)):
            return None
        return placement.memory_fraction(cap, gpus)

    def request(self, index: int, *, gpus: Sequence[Device] | None = None, is_worker: bool = True) -> None:
        """Have a child forked, for `start` to set up. Before `capture`, this lets the two overlap."""
        pinned = self.gpus_of(index) if gpus is None else gpus
        reachable, environ = self._reachable(pinned), self.options.environ
        plan = self._shared_plan()
        imports = dataclasses.replace(self.imports, branch=plan) if plan else self.imports
        try:
            child = Child(imports, environ, index=index, gpus=reachable, pinned=bool(pinned), is_worker=is_worker)
        except OSError as error:
            raise start_error(error, worker=index) from error
        self._requested[index] = child, pinned

    def cancel_requests(self) -> None:
        """End the children that `start` has not taken."""
        while self._requested:
            self._requested.popitem()[1][0].close()

    def start(self, index: int, body: Pickled, *, stream: object = None) -> Child:
        """Start a child, without waiting for it. Flush its channel, or call `wait_started`, to go on.

        A worker's `body` is a function and its arguments (see `boot.Setup`). Under ``seed=``, children with
        the same `stream`, by default their index, draw the same random numbers.
        """
        if index not in self._requested:
            self.request(index)
        child, pinned = self._requested.pop(index)
        try:
            if not self.placement.inherits and inventory.inventories:
                inventory.hidden.update({gpu.uuid for gpu in inventory.visible()} - {gpu.uuid for gpu in pinned})
            setup = self._setup(child, pinned, body, index if stream is None else stream)
            child.channel.send(Kind.SETUP, setup, block=False)
        except BaseException as error:
            child.close()
            if isinstance(error, OSError):
                raise start_error(error, worker=index) from error
            raise
        self._has_started.add(index)
        return child

    def _workers_on_gpu(self, index: int) -> int:
        return self.placement.workers_on_gpu(index, self.count)

    def _environment(self, child: Child, users_own: dict[str, str], fraction: float | None) -> dict[str, str]:
        workers_on_gpu = self._workers_on_gpu(child.index)
        variables: dict[str, str] = {}
        for backend in [*_registry.known(), *filter(None, [self.options.backend])] if child.gpus else ():
            variables.update(backend.environment(workers_on_gpu=workers_on_gpu, memory_fraction=fraction))
        return {name: value for name, value in variables.items() if name not in users_own}

    def _setup(self, child: Child, pinned: Sequence[Device], body: Pickled, stream: object) -> Setup:
        options, inherited = self.options, InheritedState.capture()
        users_own = {k: v for k, v in inherited.environment.items() if k not in _identity.this.own_variables}
        users_own.update(options.environ)
        fraction = self._memory_fraction(pinned)
        limits = cores.thread_variables(self.threads, users_own) if self.threads else {}
        ours = limits | self._environment(child, users_own, fraction)
        inherited.environment.update({**ours, **options.environ})
        if pinned or self.placement.hides_gpus:
            inherited.environment[VISIBILITY] = self.placement.visibility(pinned, inherited.environment)
            users_own.pop(VISIBILITY, None)

        self.levels.refresh()
        parent: Any = multiprocessing.current_process()
        seed = None if options.seed is None else (options.seed, "start", stream)
        return Setup(
            inherited=inherited,
            identity=_identity.Identity(
                index=child.index,
                count=self.count,
                depth=_identity.this.depth + 1,
                current_gpu=self._current_gpu,
                workers_on_gpu=self._workers_on_gpu(child.index),
                threads=self.threads or _identity.this.threads,
                own_variables=tuple(inherited.environment.keys() - users_own.keys()),
            ),
            plan=Plan(self.imports.frameworks + options.preload, bool(child.gpus), fraction, limits, seed),
            serializer=options.serializer,
            parent=(os.getpid(), parent.name),
            process_identity=processes.next_identity() if child.crash_log else (),
            authkey=bytes(parent.authkey),
            semaphore_prefix=processes.semaphore_prefix(),
            resource_tracker=descriptors.copy_of(tracker.fileno()),
            crash_log=child.crash_log,
            ignored_signals=[] if child.crash_log else signals.ignored_here(),
            inventories=inventory.inventories,
            hidden_gpus=inventory.hidden,
            redirected_streams=relay.redirected_streams(),
            log_levels=self.levels.levels,
            users_modules=self._users_modules,
            reports_imports=self._shared_imports is not None and self._shared_imports.wants_reports(),
            times_imports=self._shared_imports is not None and child.index in self._has_started,
            plugins=self._plugins.bundle(None),
            body=body.bundle(self.visible_uuids(pinned)),
        )
