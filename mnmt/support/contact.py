"""Ends a process whose peer on another machine has fallen silent, where a collective would wait without end.

A machine that loses its power or its network closes no connection. So the system is asked to probe gloo's own, and
the peer's system answers even while its process is busy for hours. Only Linux says when a peer last answered.
"""

import contextlib
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from mnmt.support.terminal import console

SILENCE = 60.0  # seconds, after which a machine is lost
_PROBES = 12  # in that time
_ESTABLISHED = 1
_TCP_INFO = struct.Struct("B51xII")  # of linux/tcp.h: the state, and the milliseconds since data came, and an ACK


def descriptors() -> set[str]:
    """This process's open files, as the numbers and targets of their links."""
    found = set()
    for link in Path("/proc/self/fd").iterdir() if sys.platform == "linux" else []:
        with contextlib.suppress(OSError):  # it has been closed since
            found.add(f"{link.name} {link.readlink()}")
    return found


@contextlib.contextmanager
def watching(opened: Collection[str], rank: int) -> Iterator[None]:
    """Watches those of these `descriptors` that are connections to other machines."""
    with contextlib.ExitStack() as stack:
        peers = {}
        for descriptor in opened:
            with contextlib.suppress(OSError):  # it is not a TCP connection
                if "socket:" in descriptor:
                    own = stack.enter_context(socket.socket(fileno=os.dup(int(descriptor.split()[0]))))
                    if (address := own.getpeername()[0]) != own.getsockname()[0]:
                        _keep_probing(own)
                        peers[own] = address
        if peers:
            is_over = threading.Event()
            watcher = threading.Thread(target=_watch, args=(peers, rank, is_over), daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(is_over.set)
        yield


def _keep_probing(connection: socket.socket) -> None:
    pause = max(1, round(SILENCE / _PROBES))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, pause)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, pause)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 10 * _PROBES)  # so the system never gives up first
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _watch(peers: dict[socket.socket, str], rank: int, is_over: threading.Event) -> None:
    while not is_over.wait(SILENCE / 60):
        if lost := sorted({address for connection, address in peers.items() if _is_silent(connection)}):
            console.print(
                f"error: rank {rank} has heard nothing from the machine at {', '.join(lost)} for {SILENCE:.0f} "
                "seconds. What was saved is whole, and the same command resumes from it."
            )
            time.sleep(SILENCE / 6)  # so that the other ranks here name that machine too, and not this process
            os._exit(1)  # nothing can interrupt a collective


def _is_silent(connection: socket.socket) -> bool:
    """A connection that the peer has closed is not: gloo raises for that."""
    state, *since = _TCP_INFO.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
    return state == _ESTABLISHED and min(since) >= 1000 * SILENCE
