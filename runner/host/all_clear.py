"""Sends and receives the "all-clear", a UDP datagram that saves worker nodes from polling shared storage.

The head node keeps sending the datagram for as long as the attempt's folder has no file that the workers must react to.
A worker that receives no datagram polls the folder instead. That happens when the attempt is stopping, when the head
node is lost, and when a firewall drops the datagrams. So a lost datagram costs only some extra polling.
"""

from __future__ import annotations

import contextlib
import math
import os
import socket
import time
from pathlib import Path

VALID_SECONDS = 1.0
"""How long a worker trusts one datagram. The head sends several in that time."""


class AllClearListener:
    """Receives the all-clear on a worker node. The datagram holds the attempt's path, which identifies the attempt."""

    def __init__(self, attempt: Path) -> None:
        self._message, self._socket, self._heard_at = os.fsencode(attempt), _open_socket(), -math.inf
        self._socket.bind(("", 0))
        self.port: int = self._socket.getsockname()[1]

    def is_heard(self) -> bool:
        """Reads the waiting datagrams, and returns whether an all-clear was read within the last `VALID_SECONDS`."""
        # Reading one extra byte keeps a longer datagram from being truncated into a match.
        with contextlib.suppress(OSError):
            while self._socket.recv(len(self._message) + 1) == self._message:
                self._heard_at = time.monotonic()
        return time.monotonic() - self._heard_at < VALID_SECONDS


class AllClearSender:
    """Sends the all-clear from the head node to the worker nodes."""

    def __init__(self, attempt: Path) -> None:
        self._message, self._socket = os.fsencode(attempt), _open_socket()
        self._addresses: list[tuple[str, int]] = []

    def add(self, node: str, port: int) -> None:
        with contextlib.suppress(OSError):
            self._addresses.append((socket.gethostbyname(node), port))

    def send(self) -> None:
        for address in self._addresses:
            with contextlib.suppress(OSError):
                self._socket.sendto(self._message, address)


def _open_socket() -> socket.socket:
    return socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
