"""The parts of the differential test's programs, importable by the standard Pool's workers."""


class Custom(Exception):
    pass


def echo(*args):
    return args


def first(value, *_):
    return value


def mutate(value, *_):
    if isinstance(value, list):
        value.append("seen")
    return value


def picky(value, *_):
    if not value:
        raise Custom("empty", 3)
    return repr(value)


FUNCTIONS = [echo, first, mutate, picky]
METHODS = ["apply", "apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"]


def _attempt(get):
    try:
        return "result", repr(get())
    except Exception as error:
        return type(error).__name__, repr(error.args)


def _start(pool, method, function, values, container, chunksize):
    """Submit one call, and return a function that gives all that can be seen of it."""
    call = getattr(pool, method)
    if method.startswith("imap"):
        results = call(function, container(values))
        order = list if method == "imap" else sorted
        return lambda: (order(_attempt(results.next) for _ in values), _attempt(results.next))
    if method.startswith("apply"):
        arguments = function, (values,)
    else:
        items = [(value, 1) for value in values] if method.startswith("star") else values
        arguments = function, container(items), chunksize
    if not method.endswith("async"):
        outcome = _attempt(lambda: call(*arguments))
        return lambda: outcome
    called = []
    pending = call(*arguments, callback=called.append, error_callback=called.append)
    # The standard Pool forgets the callback of an empty map.
    return lambda: (_attempt(pending.get), pending.successful(), repr(called) if values else None)


def run(pool, program):
    return [finish() for finish in [_start(pool, *call) for call in program]]
