"""The least that a new share() of one CUDA tensor must do, with no function to send and no fault handling.

The parent takes a snapshot, makes a handle, waits for the copy, and keeps it until the child closes a socket.
"""

import contextlib
import multiprocessing
import os
import pickle
import select
import socket
import threading

import torch

from gpupool_torch import ipc, private

_CLOSED_TOGETHER = 5  # about as many as a pool's worker drops at once. Closing each in turn is slower.


def serve(sock, read):
    torch.cuda.init()
    opened, tokens = [], []
    while (received := socket.recv_fds(sock, 4096, 1))[0]:
        opened.append(private.open_ipc_handle(0, pickle.loads(received[0])))
        tokens += received[1]
        result = read(torch.empty(0, device="cuda").set_(opened[-1]))
        torch.cuda.synchronize()
        sock.send(pickle.dumps(result))
        if len(opened) == _CLOSED_TOGETHER:
            opened.clear()
            while tokens:
                os.close(tokens.pop())


def free_when_closed(watcher, lent):
    while True:
        for fd, _ in watcher.poll():
            watcher.unregister(fd)
            lent.pop(fd)[0].close()


@contextlib.contextmanager
def bare_loop(read):
    """Give a function that has a child call `read` on a snapshot of a flat float tensor."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    child = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, read), daemon=True)
    child.start()
    theirs.close()
    watcher, lent = select.epoll(), {}
    threading.Thread(target=free_when_closed, args=(watcher, lent), daemon=True).start()

    def send(tensor):
        snapshot = tensor.clone()
        handle = ipc.link_snapshot(snapshot.untyped_storage(), "").handle
        torch.cuda.synchronize()
        kept, token = socket.socketpair(type=socket.SOCK_SEQPACKET)
        lent[kept.fileno()] = kept, snapshot
        watcher.register(kept, select.EPOLLIN)
        with token:
            socket.send_fds(ours, [pickle.dumps(handle)], [token.fileno()])
            return pickle.loads(ours.recv(4096))

    with ours:
        yield send
    child.join()
