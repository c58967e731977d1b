"""Which lines of the script's top level have an effect on something imported, and whether a worker has that effect.

It only reads code, so `gpupool doctor` can use it on a script that has not run.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gpupool._late_imports import OUR_PACKAGES
from gpupool._script.changes import PrivateChanges, stays_behind
from gpupool._script.facts import CALLED, MUTATORS, Call, Facts, Import, Ref, Step
from gpupool._script.settings import ENTRIES
from gpupool._script.sources import Source, is_class_body
from gpupool._serialize import bytecode

FIX = "Pass a function that does it as setup=, or pass script_mode='import' to run the top level in each worker."
WARNING_FILTERS = "warnings.simplefilter", "warnings.filterwarnings"
_HAS_CONTENTS = "it has the parent's contents"

# Calls that change nothing which a worker could have.
_NO_EFFECT = re.compile(
    r"(gpupool|(torch\.)?multiprocessing|concurrent|threading|asyncio|subprocess|time|shutil|pathlib|json|pickle"
    r"|argparse|pprint|gc|unittest|pytest|tqdm|IPython|click|typer|fire|tyro|sys\.(exit|std\w+)"
    r"|os\.(?!register_at_fork|nice|environ|chdir|umask|putenv)\w+|(numpy|torch)\.(save\w*|testing)"
    r"|torch\.cuda\.(synchronize|empty_cache)|matplotlib\.pyplot\.(?!rc|style|switch_backend)\w+)\b"
)
_INHERITED = re.compile(r"os\.(environ|chdir|umask)|sys\.(path|argv|setrecursionlimit)|resource\.|logging\.|site\.")
_BY_BACKENDS = re.compile(
    r"mxnet\.(npx|util)\.set_np|jax\.config\.update"
    r"|torch\.(set_default_dtype|set_float32_matmul_precision|use_deterministic|cuda\.set_(device|per_process_memory))"
)
_SEED = re.compile(r".*\b(seed|manual_seed\w*|set_seed|set_random_seed|seed_everything)$")


class Verdict(NamedTuple):
    line: int
    subject: str
    """The dotted name that the line calls, assigns or imports."""
    is_carried: bool
    remark: str
    module: str | None = None
    """For an import: a worker that has imported this lacks nothing."""
    private: Ref | None = None
    """The private global or class attribute of one of the user's modules that the line changes."""
    body: types.CodeType | None = None
    """Which of the script's bodies led to it. An import names none."""


def _private_variable(source: Source, steps: tuple[Step, ...]) -> Ref | None:
    depth = 2 if any(map(is_class_body, source.called(steps[0]))) else 1
    name = str(steps[:depth][-1])
    return Ref(source.name, steps[:depth]) if name.startswith("_") and not name.endswith("__") else None


def _is_setter(code: types.CodeType, facts: Facts, variable: Ref) -> bool:
    """A function that takes nothing, or first looks at the variable, more likely sets up something of its process."""
    is_method = code.co_varnames[:1] in (("self",), ("cls",))
    takes_more = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    takes_something = code.co_argcount + code.co_kwonlyargcount > is_method or bool(takes_more)
    return takes_something and not any(variable.steps[-1] in ref.steps for ref in facts.tested)


def _is_standard(module: object) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


@functools.lru_cache(8)
def unused_imports(source: Source) -> list[Import]:
    """The imports whose names the code never reads, which must be there for their effect."""
    everything = [*source.top, *map(source.facts, source.inner)]
    loaded = {name for facts in everything for name in facts.loaded}

    def is_used(found: Import) -> bool:
        first, *rest = str(found.target.module).split(".")
        # After `import a.b`, a use of `a` alone would not import `a.b` in a worker.
        return found.name in loaded and (bool(found.target.steps) or found.name != first or loaded.issuperset(rest))

    imports = (found for facts in everything for found in facts.imports if found.name != "*")
    return [found for found in imports if not is_used(found) and not _is_standard(found.target.module)]


class Reader:
    def __init__(
        self, script: Source, own_module: Callable[[str], Source | None], is_module: Callable[[str], bool]
    ) -> None:
        self._script, self._own_module, self._is_module = script, own_module, is_module
        self._functions: dict[int, list[Verdict]] = {}
        self._settings: set[Ref] = set()

    def private_changes(self, own: Iterable[Source]) -> PrivateChanges:
        """A registration in one of the user's `own` modules counts too, since a worker may never import that."""
        found = [verdict for facts in self._script.top for verdict in self._effects(self._script, facts)]
        settings = frozenset(self._settings)
        for source in own:
            calls = (call for facts in source.top for call in facts.calls if _registers(call))
            verdicts = (verdict for call in calls for verdict in self._call(source, call))
            found += [verdict for verdict in verdicts if verdict.private and verdict.private.module != source.name]
        registries = frozenset(verdict.private for verdict in found if verdict.private and verdict.is_carried)
        return PrivateChanges(registries, settings - registries)

    def verdicts(self) -> list[Verdict]:
        found = [*self._imports()]
        for body in self._script.bodies:
            found += (verdict._replace(body=body) for verdict in self._effects(self._script, self._script.facts(body)))
        by_line: dict[object, Verdict] = {}
        for verdict in sorted(found, key=lambda verdict: (verdict.line, verdict.is_carried)):
            by_line.setdefault(verdict.line if len(self._script.bodies) == 1 else verdict, verdict)
        return list(by_line.values())

    def _imports(self) -> Iterator[Verdict]:
        for line, target, _ in unused_imports(self._script):
            subject, module = f"import {target}", str(target if self._own_module(str(target)) else target.module)
            if self._own_module(module):
                yield Verdict(line, subject, False, "your own modules are not imported for their effect", module)
            elif target.steps and not self._is_module(str(target)):
                continue  # a function or a class that the script happens not to use
            elif target.steps:
                yield Verdict(line, subject, False, "only a plain `import` is repeated for its effect", str(target))
            elif module not in OUR_PACKAGES:
                yield Verdict(line, subject, True, "each worker imports it")

    def _effects(self, source: Source, facts: Facts) -> Iterator[Verdict]:
        for line, target in facts.writes:
            place = source.absolute(target)
            if place.module == source.name and source is not self._script:
                yield _change_inside(line, str(place), _private_variable(source, place.steps))
            elif place.module != source.name and (verdict := self._assignment(line, place)):
                yield verdict
        if source is not self._script:
            for name, (store, *_) in facts.stores.items():
                subject = f"{source.name}.{name}"
                remark = f"{subject} is bound through `global`, and so stays behind"
                yield Verdict(store.line, subject, False, remark, private=_private_variable(source, (name,)))
        for call in facts.calls:
            if call.is_statement or call.is_decorator:
                yield from self._call(source, call)

    def _assignment(self, line: int, place: Ref) -> Verdict | None:
        name = str(place)
        if _INHERITED.match(name):
            return Verdict(line, name, True, "a worker inherits it")
        if stays_behind(place):
            return Verdict(line, name, False, "it belongs to this process")
        known = _by_name(line, name)
        if CALLED in place.steps or (known and known.is_carried):
            return known
        return Verdict(line, name, True, "it has the parent's value")

    def _home(self, callee: Ref) -> tuple[Source | None, Ref]:
        """The user's module that defines the callee, if one does, and the callee's way from there."""
        for _ in range(8):  # through packages that only pass a name on
            while callee.steps and self._own_module(f"{callee.module}.{callee.steps[0]}"):
                callee = Ref(f"{callee.module}.{callee.steps[0]}", callee.steps[1:])
            source = self._script if callee.module == self._script.name else self._own_module(str(callee.module))
            if source is None or not callee.steps or callee.steps[0] not in source.aliases:
                break
            callee = source.absolute(Ref(None, callee.steps))
        return source, callee

    def _call(self, source: Source, call: Call) -> Iterator[Verdict]:
        home, callee = self._home(source.absolute(call.callee))
        name = str(callee)
        if home is None:
            if name == "signal.signal":
                is_alarm = any(ref.steps[-1:] == ("SIGALRM",) for ref in call.arguments)
                yield Verdict(call.line, name, is_alarm, "only the handler for SIGALRM crosses")
                return
            if name in WARNING_FILTERS and _has_text(source, call, "error"):
                yield Verdict(call.line, name, False, 'a filter of "error" crosses as "default"')
                return
            is_write = MUTATORS.intersection(callee.steps[-1:]) and callee.steps[1:]  # which has its own verdict
            verdict = None if is_write or (call.is_decorator and "register" not in name) else _by_name(call.line, name)
            yield from filter(None, [verdict])
            return
        if not callee.steps or (home is self._script and callee.steps[0] not in home.stores):
            return  # a built-in function
        if not home.called(callee.steps[0]):  # a method of one of its objects
            if home is not self._script:
                yield _after(call, home, _change_inside(call.line, name, _private_variable(home, callee.steps)))
            return
        codes = home.called(next(step for step in reversed(callee.steps) if step != CALLED))
        if call.is_decorator:  # its work is often done by the function that it returns
            codes += [inner for code in codes for inner in bytecode.inner(code)]
        for code in codes:
            for inner in self._function(home, code):
                if inner.private and source is self._script and _is_setter(code, home.facts(code), inner.private):
                    self._settings.add(inner.private)
                yield inner if home is self._script else _after(call, home, inner)

    def _function(self, source: Source, code: types.CodeType) -> list[Verdict]:
        if id(code) not in self._functions:
            self._functions[id(code)] = []  # for a function that calls itself
            self._functions[id(code)] = list(dict.fromkeys(self._effects(source, source.facts(code))))
        return self._functions[id(code)]


def _has_text(source: Source, call: Call, text: str) -> bool:
    """Whether the call's first argument seems to be this short text."""
    for facts in source.naming(call.callee.steps[-1]):
        may_wrap = all(other.line != call.line + 1 for other in facts.calls)
        if (call.line, text) in facts.texts or (may_wrap and (call.line + 1, text) in facts.texts):
            return True
    return False


def _registers(call: Call) -> bool:
    return call.is_decorator or (call.is_statement and "register" in str(call.callee.steps[-2:]).lower())


def _change_inside(line: int, subject: str, private: Ref | None) -> Verdict:
    """For a change to an object in one of the user's modules."""
    remark = f"{private} is private, and so stays behind" if private else _HAS_CONTENTS
    return Verdict(line, subject, private is None, remark, private=private)


def _after(call: Call, home: Source, verdict: Verdict) -> Verdict:
    """The verdict on something that a function of `home` does, as one on the line that calls it."""
    if verdict.private and verdict.private.steps[0] not in home.rebound and _registers(call):
        verdict = verdict._replace(is_carried=True, remark=_HAS_CONTENTS)
    return verdict._replace(line=call.line)


def _by_name(line: int, name: str) -> Verdict | None:
    for title, entry in ENTRIES.items():
        if entry.calls and re.match(entry.calls, name):
            return Verdict(line, name, True, f"as part of {title}")
    if _INHERITED.match(name) or _BY_BACKENDS.match(name):
        return Verdict(line, name, True, "a worker inherits it")
    if _SEED.match(name):
        return Verdict(line, name, True, "but each worker has random numbers of its own, which seed= fixes")
    return None if _NO_EFFECT.match(name) else Verdict(line, name, False, "gpupool never repeats a call")
