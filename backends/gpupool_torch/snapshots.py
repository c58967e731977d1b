"""The CUDA tensors of one `share()`, copied into one allocation for each GPU.

Making and opening an IPC handle takes many times as long as copying a layer's weights, so they all have the same one.
"""

from __future__ import annotations

import pickle
from typing import Any

import torch

from gpupool import Backend, DeviceError, Transfer
from gpupool_torch import ipc, private

_ALIGNMENT = 512  # as torch's allocator gives, which some kernels count on


class Snapshot:
    """It unpickles as the allocation's storage. The size is known, and the copy made, only after the last `add`."""

    def __init__(self, device: torch.device, gpu: str, transfer: Transfer) -> None:
        self._device, self._gpu, self._size = device, gpu, 0
        self._sources: list[tuple[int, torch.Tensor]] = []
        """Each tensor, with the number of unused bytes before it."""
        self._lent: list[torch.UntypedStorage] = []
        self._reduction = _open, (transfer.later(self._take), transfer.lend(self._lent, gpu))

    def add(self, dense: torch.Tensor) -> tuple[Any, ...]:
        """Return the reduction of the storage that will hold this tensor's bytes."""
        padding = -self._size % _ALIGNMENT
        start = self._size + padding
        self._size = start + dense.nbytes
        self._sources.append((padding, dense))
        return ipc.part_of, (self, start, self._size)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction

    def _take(self) -> bytes:
        """Raises RuntimeError if there is no room for a second copy, or if it cannot be shared."""
        sources, self._sources = self._sources, []
        whole = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        storage = whole.untyped_storage()
        if whole.untyped_storage() is not storage:
            raise RuntimeError("this torch forgets a storage's attributes, so a receiver could not keep its loan")
        with private.without_overrides():
            pieces, gaps = [], {size: whole.new_empty(size) for size in {size for size, _ in sources} if size}
            for padding, dense in sources:
                if padding:
                    pieces.append(gaps[padding])
                pieces.append(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8))
            if len(pieces) == 1:
                whole.copy_(pieces[0])
            else:  # a few kernels, where a copy for each would take longer to launch than to run
                torch.cat(pieces, out=whole)
        link = ipc.link_snapshot(storage, self._gpu)  # while the copy runs
        self._lent.append(storage)
        fields = pickle.dumps(tuple(link))
        torch.cuda.synchronize(self._device)
        return fields


def _open(fields: bytes, loan: object) -> torch.UntypedStorage:
    """If this raises, gpupool asks the lender for a copy in host memory."""
    link = ipc.Link(*pickle.loads(fields))._replace(loan=loan)
    storage = ipc.open_link(link, None if torch.version.cuda is None else Backend.gpu_index(link.gpu))
    if storage is None:
        raise DeviceError(f"A share() is on {link.gpu}, which this process cannot see, and its maker has ended.")
    return storage
