"""Carrying an exception to the parent with its type, attributes, causes and traceback."""

from __future__ import annotations

import pickle
import traceback
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from gpupool._devices import exclusive
from gpupool._errors import SerializationError, describe, serialization_error
from gpupool._interrupts import reraise_interrupt
from gpupool._serialize.bundles import Bundle, ResultPacker, open_any
from gpupool._serialize.payload import Packed

_LONGEST_CHAIN = 16


class Failure(NamedTuple):
    """An exception in transit. `text` is its traceback, which survives even if the rest cannot load."""

    packed: Packed | Bundle
    text: str


def load_error(what: str, cause: BaseException) -> SerializationError:
    """The error for something that was pickled but cannot be loaded."""
    advice = "Check that its modules can be imported there, and that pickle.loads(pickle.dumps(obj)) works."
    message = f"{what} could not be loaded in the receiving process ({describe(cause)}).\n"
    message += exclusive.advice(cause) or advice
    return serialization_error(message, cause, (pickle.UnpicklingError, BrokenProcessPool))


def _frames(error: BaseException) -> dict[str, Any] | None:
    import tblib

    frames: dict[str, Any] | None = error.__traceback__ and tblib.Traceback(error.__traceback__).to_dict()
    return frames


def capture(error: BaseException, packer: ResultPacker) -> Failure:
    text = "".join(traceback.format_exception(error))
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and len(chain) < _LONGEST_CHAIN:
        chain.append(cause)
    try:
        if len(chain) > 1:
            try:
                return Failure(packer.pack([(link, _frames(link)) for link in chain]), text)
            except Exception:  # a cause that cannot cross is still there in the text
                pass
        return Failure(packer.pack(error, "exception"), text)
    except SerializationError as refusal:
        refusal.args = (f"{refusal.args[0]}\nThe task had raised {describe(error)}",)
        return Failure(packer.pack(refusal), text)


def restore(failure: Failure) -> BaseException:
    try:
        loaded: object = open_any(failure.packed)
        if isinstance(loaded, list):
            return _relink(loaded)
        if not isinstance(loaded, BaseException):
            raise TypeError(f"it was rebuilt as {loaded!r}, which is not an exception")
        error = loaded
    except BaseException as cause:
        reraise_interrupt(cause)
        error = load_error("The task's exception", cause)
    object.__setattr__(error, "__cause__", RemoteTraceback(f'\n"""\n{failure.text}"""'))
    return error


def _relink(chain: list[tuple[BaseException, Any]]) -> BaseException:
    """A cause of its own takes the place of the RemoteTraceback, so the frames go on the exceptions."""
    import tblib

    cause = None
    for error, frames in reversed(chain):
        BaseException.with_traceback(error, frames and tblib.Traceback.from_dict(frames).as_traceback())
        object.__setattr__(error, "__cause__", cause)
        cause = error
    return chain[0][0]


def annotate(error: BaseException, **attributes: object) -> BaseException:
    """Set attributes on an exception of any class, even a frozen one."""
    vars(error).update(attributes)
    return error
