"""Making a child's log records come out as if they had been logged in the parent.

The child's loggers get the parent's levels, and a stand-in for its handlers and filters, which sends records to
it. An imported module may add the same handler or filter in both processes, and that one must act only once. So
each has a *signature*, and a record lists the signatures that have already dealt with it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import numbers
import operator
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gpupool._compat.log_changes import LogChanges
from gpupool._interrupts import reraise_interrupt
from gpupool._ipc.channel import Channel, Kind
from gpupool._script import import_hook

_log = logging.getLogger("gpupool")
_PLAIN = str, int, float, bool, type(None)
_DESTINATIONS = "baseFilename", "address", "host", "port", "url", "mailhost", "toaddrs"  # of the standard handlers


def named_loggers() -> list[logging.Logger]:
    """All but the root."""
    return [log for log in list(logging.root.manager.loggerDict.values()) if isinstance(log, logging.Logger)]


def debug(message: str, *arguments: object) -> None:
    """gpupool's own records are logged in the middle of its work, which a handler that raises must not stop."""
    try:
        _log.debug(message, *arguments, stacklevel=2)
    except Exception as error:
        reraise_interrupt(error)
        _report_error()


def _report_error() -> None:
    if logging.raiseExceptions and sys.stderr:
        traceback.print_exc()


def _handler_signature(handler: logging.Handler) -> str:
    """Equal in two processes if the handlers are of one class and, as far as can be told, write to one place."""
    cls, attributes = type(handler), vars(handler)
    stream = getattr(handler, "stream", None)
    place: object = [attributes[name] for name in _DESTINATIONS if name in attributes]
    if isinstance(attributes.get("target"), logging.Handler):
        place = _handler_signature(attributes["target"])
    elif not place and stream is not None:
        place = _stream_signature(stream)
    elif not place and (cls.__module__ == "__main__" or cls is _Forwarder):  # no import can have added it
        place = os.getpid()
    elif not place:
        place = sorted(value for value in attributes.values() if isinstance(value, str))
    return f"{cls.__module__}.{cls.__qualname__} {place}"


def _stream_signature(stream: Any) -> object:
    for name in "stderr", "stdout":
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return name
    path = getattr(stream, "name", None)
    return os.path.abspath(path) if isinstance(path, str) else os.getpid()  # any other stream is this process's own


def _filter_signature(check: Any) -> str:
    if code := getattr(check, "__code__", None):
        return f"{check.__module__}.{code.co_name} {code.co_firstlineno}"
    return f"{type(check).__module__}.{type(check).__qualname__} {getattr(check, 'name', '')}"


def _filter_signatures(filterer: logging.Filterer) -> tuple[str, ...]:
    return tuple(map(_filter_signature, filterer.filters))


def _filters_beyond(filters: Iterable[Any], signatures: Iterable[str]) -> Iterator[Any]:
    unmatched = list(signatures)
    for check in filters:
        if (signature := _filter_signature(check)) in unmatched:
            unmatched.remove(signature)
        else:
            yield check


def _apply_filters(filters: Iterable[Any], record: logging.LogRecord) -> logging.LogRecord | None:
    filterer = logging.Filterer()
    filterer.filters.extend(filters)
    verdict: object = filterer.filter(record)  # from Python 3.12, a filter may return another record
    return verdict if isinstance(verdict, logging.LogRecord) else record if verdict else None


def _lineage(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    """The loggers whose handlers get this one's records."""
    while logger:
        yield logger
        logger = logger.parent if logger.propagate else None


class _Settings(NamedTuple):
    level: int = logging.NOTSET
    propagate: bool = True
    disabled: bool = False
    handlers: frozenset[str] = frozenset()
    filters: tuple[str, ...] = ()
    handler_filters: tuple[tuple[str, int, tuple[str, ...]], ...] = ()
    """For each handler that has a level or filters: its signature, the level, and the filters' signatures."""

    @classmethod
    def of(cls, log: logging.Logger) -> _Settings:
        handlers = frozenset(_handler_signature(h) for h in log.handlers if not isinstance(h, logging.NullHandler))
        choosy = [handler for handler in log.handlers if handler.level or handler.filters]
        handler_filters = tuple((_handler_signature(h), h.level, _filter_signatures(h)) for h in choosy)
        return cls(log.level, log.propagate, log.disabled, handlers, _filter_signatures(log), handler_filters)


_UNTOUCHED = _Settings()


@dataclasses.dataclass(frozen=True)
class LogLevels:
    """The parent's logging, as far as a child needs to know it."""

    loggers: dict[str, _Settings]
    disabled_up_to: int
    imported: frozenset[str]
    """The modules that the parent has imported, of those that these loggers are named after."""

    @classmethod
    def capture(cls) -> LogLevels:
        loggers = {"root": _Settings.of(logging.root)}
        for log in named_loggers():
            if (settings := _Settings.of(log)) != _UNTOUCHED:
                loggers[log.name] = settings
        names = {*loggers, *(name.partition(".")[0] for name in loggers)}
        return cls(loggers, logging.root.manager.disable, frozenset(filter(sys.modules.__contains__, names)))

    @property
    def any_handler(self) -> bool:
        """Whether a child may send records."""
        return any(settings.handlers or settings.filters for settings in self.loggers.values())


class LevelWatch:
    """Notices changes to the parent's logging, cheaply enough to ask on every call."""

    def __init__(self) -> None:
        self._changes = LogChanges()
        self.levels = LogLevels.capture()

    def refresh(self) -> bool:
        """Bring `levels` up to date, and return whether it has changed."""
        if not self._changes.any_since_last_time() or (levels := LogLevels.capture()) == self.levels:
            return False
        self.levels = levels
        return True


class SentRecord(NamedTuple):
    fields: dict[str, Any]
    filtered_by: list[str]
    """The signatures of the filters that it has passed in the child."""
    handled_by: dict[str, set[str]]
    """The loggers whose handlers are to get it, each with the signatures of those that have had it in the child."""
    last_resort: bool
    error: tuple[str, str, str] | None
    """The module and name of its exception's class, and the exception as text."""

    def _exc_info(self) -> Any:
        """An empty exception of its class, for filters. Handlers get none, as they would print it as the traceback."""
        with contextlib.suppress(Exception):
            if self.error:
                module, name, text = self.error
                cls = operator.attrgetter(name)(sys.modules[module])
                return cls, cls.__new__(cls, text), None
        return None

    def handle(self) -> None:
        """In the parent. A filter or a handler that raises is reported, and must not stop a pool."""
        if logging.getLogger(self.fields["name"]).disabled:
            return
        made = logging.makeLogRecord({**self.fields, "exc_info": self._exc_info()})
        if made.levelname == f"Level {made.levelno}":  # only the parent has been told its name
            made.levelname = logging.getLevelName(made.levelno)
        try:
            record = _apply_filters(_filters_beyond(logging.getLogger(made.name).filters, self.filtered_by), made)
        except Exception:
            _report_error()
            return
        if record:
            record.exc_info = None
        handlers = [
            handler
            for name, done in self.handled_by.items()
            for handler in logging.getLogger(name).handlers
            if not done or _handler_signature(handler) not in done
        ]
        if self.last_resort and logging.lastResort and not handlers:
            handlers = [logging.lastResort]
        for handler in handlers:
            if record and record.levelno >= handler.level:
                try:
                    handler.handle(record)
                except Exception:
                    handler.handleError(record)


def _portable(value: Any, depth: int = 0) -> Any:
    if type(value) in _PLAIN:
        return value
    if depth < 4 and type(value) in (list, tuple):
        return type(value)(_portable(part, depth + 1) for part in value)
    if depth < 4 and type(value) is dict:
        return {_portable(k, 4): _portable(v, depth + 1) for k, v in value.items()}
    if isinstance(value, numbers.Real):  # such as NumPy's, which a format may need as a number
        with contextlib.suppress(ValueError):
            return (int if isinstance(value, numbers.Integral) else float)(str(value))
    return str(value)


def _own_handlers(logger: logging.Logger, record: logging.LogRecord) -> list[logging.Handler]:
    return [h for h in logger.handlers if not isinstance(h, _Forwarder) and record.levelno >= h.level]


def _queues_to_another_process(handlers: list[logging.Handler]) -> bool:
    """That is the usual way to get a worker's records to its parent, so forwarding them would log them twice."""
    return any(type(getattr(h, "queue", None)).__module__.startswith("multiprocessing") for h in handlers)


def _drop(record: logging.LogRecord) -> bool:
    return False


class _Forwarder(logging.Handler):
    """Stands in for the handlers that the parent has on one logger."""

    def __init__(self, channel: Channel, logger: logging.Logger, settings: _Settings) -> None:
        super().__init__()
        self._channel, self._logger, self._settings = channel, logger, settings

    def emit(self, record: logging.LogRecord) -> None:
        own = _own_handlers(self._logger, record)
        done = {_handler_signature(handler) for handler in own if not self._defers_to_parent(handler)}
        if not (self._settings.handlers <= done or _queues_to_another_process(own)):
            self.send(record, {self._logger.name: done})

    def _defers_to_parent(self, handler: logging.Handler) -> bool:
        """Silence a handler whose twin in the parent has been made stricter, and leave its records to that."""
        for signature, level, filters in self._settings.handler_filters:
            is_stricter = level > handler.level or not set(filters) <= set(_filter_signatures(handler))
            if is_stricter and signature == _handler_signature(handler):
                handler.addFilter(_drop)
        return _drop in handler.filters

    def send(self, record: logging.LogRecord, handled_by: dict[str, set[str]], *, last_resort: bool = False) -> None:
        try:
            text = self.format(record)  # this also fills in the record's message and the traceback's text
            if self._channel.closed:  # in a process that the child has forked
                print(text, file=sys.stderr)
                return
            fields = {**_portable(vars(record), -1), "exc_info": None}
            arguments = record.args.values() if isinstance(record.args, dict) else record.args or ()
            is_plain = all(type(part) in _PLAIN for part in (record.msg, *arguments))
            if not is_plain or type(record.args) not in (tuple, dict):
                fields.update(msg=record.message, args=())
            filters = (f for f in logging.getLogger(record.name).filters if not isinstance(f, _ParentFilters))
            error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
            summary = None if error is None else (type(error).__module__, type(error).__qualname__, str(error))
            sent = SentRecord(fields, [*map(_filter_signature, filters)], handled_by, last_resort, summary)
            self._channel.send(Kind.LOG, sent)
        except Exception:
            self.handleError(record)


class _ParentFilters:
    """Stands in for the filters that the parent has on one logger.

    Only the parent can run them. So it is sent the record once, for all of its handlers, even those that the child
    has too. Here the record goes only to the handlers that the parent lacks.
    """

    def __init__(self, logger: logging.Logger, forwarder: _Forwarder, parents: dict[str, _Settings]) -> None:
        self._logger, self._forwarder, self._parents = logger, forwarder, parents

    def filter(self, record: logging.LogRecord) -> bool:
        filters = self._logger.filters
        missing = list(self._parents[self._logger.name].filters)
        for signature in (_filter_signature(check) for check in filters if check is not self):
            if signature in missing:
                missing.remove(signature)
        own = {logger.name: _own_handlers(logger, record) for logger in _lineage(self._logger)}
        if not missing or any(map(_queues_to_another_process, own.values())):
            return True
        if passed := _apply_filters(filters[filters.index(self) + 1 :], record):
            self._forwarder.send(passed, {name: set() for name in own}, last_resort=not any(own.values()))
            for name, handlers in own.items():
                for handler in handlers:
                    if _handler_signature(handler) not in self._parents.get(name, _UNTOUCHED).handlers:
                        handler.handle(passed)
        return False


class LogMirror:
    """In a child: keeps its loggers like the parent's. What the child set for itself stays until that changes."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._applied: dict[str, _Settings] = {}
        self._imported_there: set[str] = set()
        import_hook.watch(self._imported_there, self._keeping_levels)

    @contextlib.contextmanager
    def _keeping_levels(self, module: str) -> Iterator[None]:
        """A library may set its loggers up as it is imported. In the parent, the script has had the last word."""
        loggers = [logging.getLogger(name) for name in self._applied if f"{name}.".startswith(f"{module}.")]
        before = [(logger, logger.level, logger.propagate) for logger in loggers]
        yield
        for logger, level, propagate in before:
            logger.propagate = propagate
            if logger.level != level:
                logger.setLevel(level)

    def apply(self, levels: LogLevels) -> None:
        self._imported_there |= levels.imported
        for name in levels.loggers.keys() | self._applied.keys():
            if (wanted := levels.loggers.get(name, _UNTOUCHED)) != self._applied.get(name):
                self._applied[name] = wanted
                self._configure(logging.getLogger(name), wanted)
        # This empties every logger's cache. setLevel would do so for each of torch's dozens of loggers.
        logging.disable(levels.disabled_up_to)

    def _configure(self, logger: logging.Logger, wanted: _Settings) -> None:
        logger.level, logger.propagate, logger.disabled = wanted.level, wanted.propagate, wanted.disabled
        logger.handlers[:] = [h for h in logger.handlers if not isinstance(h, _Forwarder)]
        logger.filters[:] = [f for f in logger.filters if not isinstance(f, _ParentFilters)]
        if wanted.handlers:
            logger.handlers.insert(0, _Forwarder(self._channel, logger, wanted))  # first, to silence others
        if wanted.filters:
            logger.addFilter(_ParentFilters(logger, _Forwarder(self._channel, logger, wanted), self._applied))
