"""Which forkserver a set of options calls for, and starting it before it is needed."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpupool import _identity, _registry
from gpupool._devices import inventory
from gpupool._options import WorkerOptions
from gpupool._script import import_hook
from gpupool._spawn import servers

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from gpupool._options import WorkerKeywords


def imports_for(options: WorkerOptions, threads: int | None) -> servers.Imports:
    backends = _registry.in_use() + ([options.backend] if options.backend else [])
    backends += [backend for backend in _registry.known() if backend.module in options.preload]
    frameworks = {module for backend in backends for module in backend.preload(threads) if module}
    if len(frameworks) > 1:
        # Every framework brings it. Naming it would keep `start`, called before it, from matching a pool.
        frameworks.discard("numpy")
    modules = [m for m in options.preload if not any(m == backend.module for backend in backends)]
    return servers.Imports(tuple(sorted(frameworks)), tuple(modules))


def start_server(options: WorkerOptions) -> None:
    """Start it without waiting, unless the choice depends on how many workers there will be.

    Only a first start has imports and a search for GPUs ahead of it, to overlap.
    """
    if servers.has_made_request:
        return
    with contextlib.suppress(OSError):  # the first worker's start will report it
        if (imports := imports_for(options, 1)) == imports_for(options, None):
            servers.get(imports, options.environ)


def follow_imports(options: WorkerOptions, default_devices: str) -> None:
    """Whenever the script begins to import a framework, start beside it the server that a pool would then need.

    The template then has the environment and the path that the script's own import has. If the script changes them
    afterwards, its pool asks for another server, as it would have without a guess.
    """
    script = os.getpid()
    needs_gpus = (options.devices or default_devices) not in ("cpu", "inherit")

    @contextlib.contextmanager
    def guessing(module: str) -> Iterator[None]:
        is_script = os.getpid() == script and not _identity.this.depth  # not a fork, nor a worker that runs the script
        with contextlib.ExitStack() as meanwhile:
            if is_script and not servers.has_made_request and len(os.sched_getaffinity(0)) > 1:
                with contextlib.suppress(Exception):  # a guess must not fail the script's import
                    servers.get(imports_for(options, options.threads), options.environ, is_guess=True)
                    # A handler would take the probe for a child of the script's own.
                    if needs_gpus and not callable(signal.getsignal(signal.SIGCHLD)):
                        meanwhile.enter_context(inventory.probing_meanwhile())
            yield

    import_hook.watch({backend.module for backend in _registry.known()}, guessing)


def start(**worker_options: Unpack[WorkerKeywords]) -> None:
    """Start the forkserver for these options, and return at once, so that its imports overlap yours.

    A framework that you import afterwards is imported for the workers at the same time.
    """
    options = WorkerOptions().updated(worker_options)
    servers.get(imports_for(options, options.threads), options.environ)
    follow_imports(options, "auto")
