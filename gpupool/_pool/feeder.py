"""Reading a map's input and packing its items, on any thread but the driver's: an iterator may block."""

from __future__ import annotations

import functools
import marshal
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpupool._interrupts import reraise_interrupt
from gpupool._pool import flat
from gpupool._pool.driver import Driver
from gpupool._pool.inline import COPIERS, SCALARS, copy_of
from gpupool._pool.maps import MapCall
from gpupool._pool.protocol import Style
from gpupool._serialize import culprit
from gpupool._serialize.exporter import Exporter
from gpupool._serialize.payload import Packed, Storage, weight

_SMALL_ITEM = 256
_MEASURED_EVERY = 13  # measuring each inline item would slow a generator of dicts by a sixth


class Feeder:
    def __init__(
        self,
        call: MapCall,
        function: Callable[..., Any],
        source: Iterable[Any],
        exporter: Exporter,
        storage: Storage,
        driver: Driver,
    ) -> None:
        self._call, self._function, self._exporter, self._driver = call, function, exporter, driver
        self._packer, self._storage = exporter.packer(inherited=False), storage
        self._copiers = flat.Copiers()
        self.never_blocks = type(source) in (list, tuple, range)
        self._source = source
        self._iterator: Iterator[Any] | None = None
        self._input_error: BaseException | None = None

    def feed(self, *, wait: bool) -> bool:
        """Feed the call until its input ends, and return True; or, unless `wait`, until it has no room."""
        call = self._call
        while not call.ended:
            room = call.room()
            if room <= 0:
                if not wait:
                    return False
                call.more_room.wait()
            elif not self._feed_some(room):
                self._driver.post(functools.partial(self._driver.calls.end_input, call, self._input_error))
                break
        self.close()
        return True

    def close(self) -> None:
        self._packer.close()

    def _feed_some(self, room: int) -> bool:
        """Return False once the input has ended."""
        return self._feed_slice(room) if self.never_blocks else self._feed_iterator(room)

    def _add(self, items: Any) -> None:
        """The list is the driver's from here on, and may be emptied at any moment."""
        if items:
            self._call.fed += len(items)
            self._driver.post_items(self._call, items)

    def _feed_slice(self, room: int) -> bool:
        call, source = self._call, self._source
        # Small first slices get the workers going, and show how large the items are.
        part = source[call.fed : call.fed + min(room, call.max_batch + _SMALL_ITEM, 3 * call.fed + _SMALL_ITEM)]  # type: ignore[index]
        if not part:
            return False
        self._feed_values(part)
        return True

    def _feed_values(self, part: Any) -> None:
        """Feed a copy of a slice of the input, or as much of its beginning as there is room for."""
        call, values = self._call, list(part) if type(part) is tuple else part
        if type(values) is range:
            self._add(values)
            return
        try:
            if not (together := self._copiers.pack(values)):
                self._measure(values[0])
        except Exception as error:  # the item that is to blame fails by itself below
            reraise_interrupt(error)
            together = None
        if together:
            call.note_item_size(together.item_size)
            self._add(together)
            return
        items: list[Any] = []
        for value in values:
            try:
                items.append(self._item(value))
            except Exception as error:
                self._add(items)
                self._refuse(error, value)
                items = []
            if len(items) >= call.max_batch or len(items) >= _SMALL_ITEM:
                self._add(items)
                items = []
                if call.room() <= 0 or call.ended:
                    break
        self._add(items)

    def _feed_iterator(self, room: int) -> bool:
        """Each item is passed on before the next is asked for, which may wait for this one's result."""
        call = self._call
        try:
            if self._iterator is None:
                self._iterator = iter(self._source)
            for value in self._iterator:
                if not call.fed % _MEASURED_EVERY and self._measure(value):
                    room = min(room, call.room())
                if type(value) in SCALARS:
                    self._add([value])
                    room -= 1
                else:
                    try:
                        self._add([self._item(value)])
                    except Exception as error:
                        self._refuse(error, value)
                    room = min(room - 1, call.room())
                if room <= 0 or call.ended:
                    return True
        except BaseException as error:
            self._input_error = error
        return False

    def _measure(self, value: object) -> bool:
        """Note the size of a large inline value, and say so. Any other is measured as it is packed."""
        inline: Any = value if type(value) is int else copy_of(value)
        if is_large := (size := len(marshal.dumps(inline, 2))) > _SMALL_ITEM:
            self._call.note_item_size(size)
        return is_large

    def _item(self, value: Any) -> Any:
        kind, call = type(value), self._call
        if kind in SCALARS:
            return value
        copier = self._copiers.by_class.get(kind)
        if copier and (item := copier(value)) is not None:
            if kind in COPIERS:
                return item
            size = flat.size_of(item)
        else:
            item = self._pack(value)
            size = len(item) if type(item) is bytes else weight(item)
            if copier is None:
                self._copiers.learn(kind, self._packer, self._pack)
        if size > _SMALL_ITEM or call.all_inline:
            call.all_inline = False
            call.note_item_size(max(size, _SMALL_ITEM // 4))
        return item

    def _pack(self, value: object) -> Packed:
        packer = self._packer
        packed = packer.pack(value, self._storage)
        if packer.needs or packer.assigns or packer.optional:
            self._call.add_definitions(self._exporter, packer)
        return packed

    def _refuse(self, error: Exception, value: Any) -> None:
        """Fail the next item, which could not be pickled."""
        call = self._call
        self._packer.needs.clear()
        args = value if call.style == Style.STAR else (value,)
        refusal = culprit.explain(error, culprit.name_arguments(self._function, args, {}), self._packer)
        refusal.task_index = call.fed
        call.fed += 1
        self._driver.post(functools.partial(self._driver.calls.fail_next_item, call, refusal))
