"""Many inline or flat items, marshalled as they are fed, so that the driver moves bytes and never touches an item.

Marshalling also copies the items and gives their size. It does not validate them: it turns any buffer, such as an
array, into bytes. So `checked` must come first.
"""

from __future__ import annotations

import dataclasses
import gc
import itertools
import marshal
from typing import Any

from gpupool._pool.inline import ATOMS, CONTAINERS, SCALARS, copy_of

_LARGEST_BLOCK = 1 << 17
_BLOCK_BYTES = 1 << 12  # a long task goes alone, and its whole block with it
_SHORTEST_BLOCK = 8


@dataclasses.dataclass(slots=True)
class Blocks:
    """It can be sliced like a list of the items, and unpickles as one."""

    blocks: list[bytes]
    per_block: int
    wanted: range
    """Which of the items in the blocks it stands for."""
    builder: bytes | None
    """If the items are flat, and the blocks hold their fields."""

    def __len__(self) -> int:
        return len(self.wanted)

    def __getitem__(self, part: slice) -> Blocks:
        wanted, per_block = self.wanted[part], self.per_block
        first, offset = divmod(wanted.start, per_block)
        blocks = self.blocks[first : -(-wanted.stop // per_block)]
        return Blocks(blocks, per_block, range(offset, offset + len(wanted)), self.builder)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self.blocks, self.wanted.start, self.wanted.stop, self.builder)

    @property
    def item_size(self) -> int:
        return sum(map(len, self.blocks)) // len(self)


def _load(blocks: list[bytes], start: int, stop: int, builder: bytes | None) -> list[Any]:
    items: list[Any] = []
    for block in blocks:
        items += marshal.loads(block)
    del items[stop:], items[:start]
    return items if builder is None else list(zip(itertools.repeat(builder), items))


def checked(values: list[Any]) -> list[Any] | None:
    """Values that are all atoms, or all containers of one type that hold only atoms, or else None."""
    if type(values[0]) not in SCALARS and copy_of(values[0]) is None:
        return None
    kinds = set(map(type, values))
    if len(kinds) > 1 or not kinds <= CONTAINERS:
        return values if kinds <= ATOMS else None
    if dict in kinds:  # one may be given twice; and an instance's own hides its values from `get_referents` in 3.13
        values = list(map(dict.copy, values))
    # This is several times quicker than iterating. It skips a dict's keys only if they are all plain strings.
    return values if ATOMS.issuperset(map(type, gc.get_referents(*values))) else None


def pack(values: list[Any], builder: bytes | None = None) -> Blocks | None:
    """For `checked` values, or a backend's fields. None if some are so large that they are better sent singly."""
    # Version 4 writes a dict's keys once. Its table of the objects seen would only slow other values.
    version = 4 if type(values[0]) is dict else 2
    per_block = max(_SHORTEST_BLOCK, _BLOCK_BYTES // len(marshal.dumps(values[0])))
    blocks = []
    for start in range(0, len(values), per_block):
        blocks.append(marshal.dumps(values[start : start + per_block], version))
        if len(blocks[-1]) > _LARGEST_BLOCK:
            return None
    return Blocks(blocks, per_block, range(len(values)), builder)
