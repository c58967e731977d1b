"""What a worker's main function is given: its line to the parent, and what start-up has prepared."""

from __future__ import annotations

from gpupool._devices import exclusive
from gpupool._ipc.channel import Channel, Kind
from gpupool._serialize import failures
from gpupool._serialize.bundles import ResultPacker
from gpupool._serialize.importer import DefinitionCache
from gpupool._serialize.script import Key
from gpupool._spawn import relay
from gpupool._spawn.frameworks import Frameworks


class Runtime:
    frameworks: Frameworks

    def __init__(self, channel: Channel, serializer: str) -> None:
        self.channel = channel
        self.cache = DefinitionCache()
        self.body_definitions: dict[Key, int] = {}
        """Those in `cache` that were bound for the main function's arguments."""
        self.results = ResultPacker(serializer)
        self.logs = relay.LogMirror(channel)
        self.is_starting = True
        """True until the parent has been told how start-up went."""

    def report_ready(self, message: object = None) -> None:
        self.is_starting = False
        self.channel.send(Kind.READY, message)

    def report_start_failure(self, error: BaseException) -> None:
        self.is_starting = False
        self.channel.send(Kind.START_FAILED, failures.capture(exclusive.explained(error), self.results))
