"""The sender's view of its script: which definition stands for each key, as of now.

A value that has not changed keeps its definition, so it is not sent again and the worker keeps what it did to its
copy. Each key is pickled alone. Where two share an object, the newer one links into the older one's pickle.
"""

from __future__ import annotations

import collections
import hashlib
import os
import threading
import time
import types
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from gpupool._finalizers import entry_ref, nothing
from gpupool._serialize import aliasing, classes, culprit, imported, own_run, script, search
from gpupool._serialize.bytecode import names_in
from gpupool._serialize.checks import (
    Check,
    Record,
    check_value,
    count_time,
    draft_value,
    fingerprint_value,
    holders_of_parts,
    is_still_tied,
    precedence,
    shareable,
)
from gpupool._serialize.definitions import DELETED, DIGEST_BYTES, Definition, with_links
from gpupool._serialize.fingerprints import Fingerprint, fingerprint, same
from gpupool._serialize.packer import Draft, Packer, Reach
from gpupool._serialize.payload import Storage
from gpupool._serialize.script import ATTRIBUTE, CLASS, GLOBAL, IMPORTED, MISSING, SHARED, SKELETON, Key
from gpupool._serialize.serials import Serial, serial_of

Definitions = dict[Key, Definition]


def _reuses_state(function: Any, seen: tuple[object, ...] = ()) -> bool:
    """Whether a worker could change a function that has a fingerprint, so that each call needs its own copy."""
    function = getattr(function, "func", function)
    if not isinstance(function, types.FunctionType) or not (function.__closure__ or vars(function)):
        return False
    if function in seen or script.by_name(function):
        return False
    inner = (cell.cell_contents for cell in function.__closure__ or ())
    return (
        names_in(function.__code__).assigns_nonlocal
        or bool(vars(function).keys() - {"__wrapped__"})
        or any(_reuses_state(part, (*seen, function)) for part in inner)
    )


def _is_unchanged_and_alone(check: Check) -> bool:
    """The usual case, which leaves nothing to settle."""
    return check.unchanged and not (check.packer.references or check.record is None or check.record.definition.links)


class Exporter:
    def __init__(self, serializer: str, reach: Reach = Reach.CHANNEL, *, upward: bool = False) -> None:
        self.serializer, self._reach, self._upward = serializer, reach, upward
        self.storage = Storage.FROZEN if reach is Reach.CHANNEL else Storage.INLINE
        self._records: dict[Key, Record] = {}
        self._deletions: Definitions = {}
        self._functions: dict[object, tuple[Fingerprint, Definition, object]] = {}
        self._refusals: dict[Key, Definition] = {}
        self._lock = threading.RLock()
        self.skipped: set[Key] = set()
        """Keys that every receiver has for good, so they are neither checked nor sent."""

    def packer(self, links: dict[int, object] | None = None, *, inherited: bool = True) -> Packer:
        return Packer(self.serializer, upward=self._upward, inherited=inherited, reach=self._reach, links=links)

    def _definition(
        self, key: Key | None, version: bytes, packer: Packer, draft: Draft, *links: Definition
    ) -> Definition:
        sets = map(frozenset, (packer.needs, packer.optional, packer.assigns))
        return Definition(key, version, draft.store(self.storage), *sets, links)  # type: ignore[call-arg, arg-type]

    def function(self, function: Any) -> Definition:
        """The definition for a call's function. One that cannot change is kept for the next call."""
        is_named = type(function) is types.FunctionType and script.global_key(function, function.__globals__)
        fingerprinted: Fingerprint | None = [function] if is_named else fingerprint(function)
        slot = getattr(function, "__code__", None) or id(getattr(function, "func", function)) if fingerprinted else None
        known = self._functions.get(slot)
        if known is not None and same(known[0], fingerprinted):
            return known[1]
        packer = self.packer()
        try:
            definition = self._definition(None, b"", packer, search.draft(packer, function))
        except Exception as error:
            raise culprit.explain(error, {culprit.name_of(function): function}, packer) from error
        finally:
            packer.close()
        if fingerprinted is not None and (is_named or not _reuses_state(function)):
            if len(self._functions) >= 64:
                self._functions.clear()
            # A worker holds the function, and so the classes that it uses, for as long as this entry lasts.
            used = (script.classes.get(where) for kind, where, _ in definition.needs if kind == CLASS)
            watches = [entry_ref(cls, self._functions, slot) for cls in used if cls is not None]
            self._functions[slot] = fingerprinted, definition, watches
        return definition

    def needed_by(self, function: Definition, optional: frozenset[Key]) -> Definitions:
        """What `collect` finds for a call's function. It is quick if that is only unchanged code and plain data."""
        definitions: Definitions = {}
        keys = [*function.needs, *function.optional, *optional]
        for key in keys:
            if key in definitions or key in self.skipped:
                continue
            record, value = self._records.get(key), script.lookup(key)
            if record is None and value is MISSING and key not in self._deletions:  # a built-in's name, say
                continue
            if record is None or value is MISSING or record.definition.links or not record.is_current(key, value):
                definitions = {}
                self.collect(definitions, function.needs, function.optional | optional, function.assigns)
                break
            definitions[key] = record.definition
            keys += *record.definition.needs, *record.definition.optional
        return definitions

    def collect(
        self, definitions: Definitions, needs: Iterable[Key], optional: Iterable[Key] = (), assigns: Iterable[Key] = ()
    ) -> None:
        """Add to `definitions` what these keys stand for now, and all that those need in turn.

        A key that is optional, or that the code assigns, is left out if its value cannot be pickled.
        """
        with self._lock:
            wanted: dict[Key, bool] = {}
            todo = [(key, False) for key in optional] + [(key, True) for key in needs]
            try:
                while todo:
                    self._collect(definitions, todo, wanted, set(assigns))
                    # A worker may have to load a definition that is only linked to, and then needs what that needs.
                    if linking := [definition for definition in definitions.values() if definition.links]:
                        lacking = {key for definition in with_links(linking) for key in definition.needs}
                        todo = [(key, False) for key in lacking - definitions.keys() - wanted.keys() - self.skipped]
            except BaseException:
                for key in wanted:
                    definitions.pop(key, None)
                raise

    def _collect(
        self, definitions: Definitions, todo: list[tuple[Key, bool]], wanted: dict[Key, bool], assigned: set[Key]
    ) -> None:
        """Empty `todo`. Both it and `wanted`, which has the keys met so far, say whether each key is required."""
        checks: dict[Key, Check] = {}
        failures: dict[Key, Exception] = {}
        try:
            while todo:
                key, required = todo.pop()
                if key in self.skipped or (key in definitions and key not in wanted):
                    continue
                if key in wanted and wanted[key] >= required:
                    continue
                wanted[key] = required
                try:
                    found = definitions.get(key) or self._current(key, definitions, checks)
                except Exception as error:
                    failures[key] = error
                    continue
                if found is not None:
                    assigned |= found.assigns
                    if found.needs or found.optional:
                        todo += [(key, False) for key in found.optional]
                        todo += [(key, required) for key in found.needs]
            for key, failure in failures.items():
                if wanted[key] and key not in assigned:
                    if not own_run.may_define(key):
                        raise self._explain(key, failure) from failure
                    if key not in self._refusals:
                        self._refusals[key] = own_run.refusal(key, self._explain(key, failure))
                    definitions[key] = self._refusals[key]
            if checks:
                if not all(map(_is_unchanged_and_alone, checks.values())):
                    self._settle(checks)
                # Not from `_records`, from which the collector may remove a record at any time.
                definitions.update(
                    {key: c.record.definition for key, c in checks.items() if c.record and key in wanted}
                )
        finally:
            for check in checks.values():
                check.packer.close()

    def _explain(self, key: Key, failure: Exception) -> Exception:
        (kind, where, name), value = key, script.lookup(key)
        if kind in (CLASS, ATTRIBUTE):
            parts = classes.state_of(value)[1] if kind == CLASS else {name: value}
            roots = {f"{script.classes[where].__name__}.{name}": part for name, part in parts.items()}
        else:
            roots = {f"{where}.{script.imported[key].name}" if kind == IMPORTED else name: value}
        packer = self.packer()
        packer.renews_locks = True
        error = culprit.explain(failure, roots, packer)
        return error if error is failure or self._upward else own_run.offer(key, error)

    def _current(self, key: Key, definitions: Definitions, checks: dict[Key, Check]) -> Definition | Packer | None:
        """Add the key's definition to `definitions` if it is surely unchanged, or else start a check of it."""
        value = script.lookup(key)
        if value is MISSING:
            # Send the deletion with this call. Without the GIL, the old definition may be freed too late.
            if self._records.pop(key, None) and key[0] == GLOBAL:
                self._deletions[key] = Definition(key, DELETED, b"")
            if key in self._deletions:
                definitions[key] = self._deletions[key]
            return None
        if key[0] == SHARED:
            definitions[key] = value._definition
            return None if self._upward else definitions[key]  # the globals that it names are the receiver's affair
        record = self._records.get(key)
        if record and record.has_fingerprint_of(key, value):
            definitions[key] = record.definition
            return record.definition
        if key not in checks:
            if record and record.quick_digest and not record.has_just_changed:
                began = time.monotonic()
                if record.quick_digest == imported.quick_digest(self.packer(), value, record.references):
                    count_time(record, key, began)
                    definitions[key] = record.definition
                    return record.definition
            checks[key] = self._check(key, value)
        return checks[key].packer

    def _check(self, key: Key, value: Any) -> Check:
        return check_value(self.packer(), key, value, self._records.get(key))

    def _add_relatives(self, checks: dict[Key, Check]) -> None:
        """Check, too, the keys that earlier calls sent and that may share objects with these."""
        todo = list(checks.values())
        while todo:
            check = todo.pop()
            if check.record is not None and check.unchanged:
                related = [link.key for link in check.record.definition.links if link.key]
            else:
                ids = shareable(check.packer).keys()
                # Listing the items could start a garbage collection, which removes records. Listing the keys cannot.
                records = ((k, self._records.get(k)) for k in list(self._records))
                related = [k for k, record in records if record and not record.object_ids.isdisjoint(ids)]
            for key in related + holders_of_parts(check):
                if key not in checks and (value := script.lookup(key)) is not MISSING:
                    try:
                        checks[key] = self._check(key, value)
                    except Exception:  # this call does not need it
                        continue
                    todo.append(checks[key])

    def _settle(self, checks: dict[Key, Check]) -> None:
        """Give each check its record, the old one if nothing about its key has changed."""
        self._add_relatives(checks)
        ordered = sorted(checks.values(), key=precedence)
        for check in ordered:
            check.unchanged = check.unchanged and is_still_tied(check, checks)
            for link in check.record.definition.links if check.record else ():
                other = checks.get(link.key) if link.key else None
                if other and not (other.unchanged and other.record and other.record.definition is link):
                    check.unchanged = False
        if all(check.unchanged for check in ordered):
            return
        # By id: the first definition that has each object, and the object's number in its pickle.
        places: dict[int, tuple[Definition, int, object]] = {}
        # The unchanged go first, since a pickle that has been sent cannot gain links.
        for check in sorted(ordered, key=lambda check: not check.unchanged):
            # A skeleton loads before everything else, so it can link to nothing.
            seen = {} if check.key[0] == SKELETON else shareable(check.packer)
            ids = seen.keys() & places.keys()
            shared = {i: places[i] for i in ids if aliasing.has_identity(seen[i][1])}
            objects = [obj for _, obj in seen.values()]
            packer, draft = check.packer, check.draft
            if shared:
                packer = self.packer({i: (definition.id, number) for i, (definition, number, _) in shared.items()})
                packer.references, packer.aliased = dict(check.packer.references), check.packer.aliased
                draft = draft_value(packer, check.key, check.value)
                seen = shareable(packer)
                packer.needs |= check.packer.needs
                packer.close()
            check.packer.close()
            links = {definition: None for definition, _, _ in shared.values()}
            holders = filter(None, map(self._records.get, holders_of_parts(check)))
            links.update((holder.definition, None) for holder in holders)
            if check.record and check.unchanged and links.keys() <= set(check.record.definition.links):
                definition = check.record.definition
                if len(links) != len(definition.links):  # the objects are numbered differently in what was sent
                    continue
            else:
                serial = serial_of(check.value)  # a new object starts afresh, even if it equals the last
                origin = f"{os.getpid()} {serial.number}".encode()
                version = hashlib.sha256(b"".join([origin, check.digest, *(link.version for link in links)])).digest()
                version = check.digest[:DIGEST_BYTES] + version
                definition = self._definition(check.key, version, packer, draft, *links)
                record = check.record = self._remember(check, definition, serial, aliasing.lasting_ids(objects))
                record.ties = collections.Counter(other.key for other, _, _ in shared.values())
            places = {i: (definition, number, obj) for i, (number, obj) in seen.items()} | places

    def _remember(self, check: Check, definition: Definition, serial: Serial, object_ids: frozenset[int]) -> Record:
        key, value, records = check.key, check.value, self._records
        references = check.packer.references
        fingerprinted = fingerprint_value(key, value, references)
        definition.inert = fingerprinted is not None and not references and key[0] != IMPORTED
        # The record must not keep its value alive: `del model` frees the model.
        reference = entry_ref(value, records, key) if isinstance(serial.obj, weakref.ref) else serial.obj
        holder = script.classes.get(key[1]) if key[0] == ATTRIBUTE else script.imported.get(key)
        holder = None if holder is None else entry_ref(holder, records, key)
        is_changing = check.record is not None and check.record.value() is value and not references.keys() - {id(value)}
        is_data = key[0] in (GLOBAL, ATTRIBUTE) and not references
        is_quick = key[0] == IMPORTED and fingerprinted is None and not definition.links
        if check.record is not None:  # or the end of its value would remove the new record
            check.record.value = check.record.holder = nothing
        record = records[key] = Record(
            *(
                definition,
                reference,
                serial,
                fingerprinted,
                check.digest,
                object_ids,
                references,
                check.packer.aliased,
                holder,
            ),
            quick_digest=imported.quick_digest(self.packer(), value, references) if is_quick else None,
            has_just_changed=is_changing,
            is_plain=check.draft.is_plain and is_data and type(definition.packed) is bytes,
        )
        return record

    def has_replaced(self, key: Key, definition: Definition) -> bool:
        record = self._records.get(key)
        return record is not None and record.definition is not definition

    def forget_others(self, kept: Collection[Definition]) -> None:
        """The script's globals and classes get new definitions when next they are needed, except for these."""
        with self._lock:
            for key in list(self._records):
                record = self._records.get(key)
                if record and key[0] in (GLOBAL, ATTRIBUTE, CLASS) and record.definition not in kept:
                    self._records.pop(key, None)
                    if key[0] == GLOBAL:  # to send if it is deleted, which no record will now show
                        self._deletions[key] = Definition(key, DELETED, b"")

    def serials(self, keys: Iterable[Key]) -> dict[Key, Serial]:
        """While these are held, any exporter gives an unchanged value the version that this one did."""
        return {key: record.serial for key in keys if (record := self._records.get(key))}

    def clear(self) -> None:
        self._records.clear()
        self._functions.clear()
