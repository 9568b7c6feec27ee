"""JSON messages over a socket. Never pickle: the other end may be running a candidate."""

import json
import socket
import threading
from typing import Any

MAX_MESSAGE_BYTES = 64 * 2**20


class Channel:
    """One end of a socket that carries a JSON object a line."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.buffer = bytearray()
        self.sending = threading.Lock()

    def send(self, message: dict[str, Any]) -> None:
        with self.sending:
            self.sock.sendall(json.dumps(message).encode() + b"\n")

    def read_some(self) -> None:
        """Raises EOFError when the other end has gone."""
        try:
            data = self.sock.recv(2**20)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self.buffer += data
        if len(self.buffer) > MAX_MESSAGE_BYTES:
            raise ValueError("a message is too long")

    def take(self) -> dict[str, Any] | None:
        """The next message, if it has arrived whole."""
        end = self.buffer.find(b"\n")
        if end < 0:
            return None
        line = bytes(self.buffer[:end])
        del self.buffer[: end + 1]
        message = json.loads(line)
        if not isinstance(message, dict):
            raise ValueError("a message is not an object")
        return message

    def receive(self) -> dict[str, Any]:
        while (message := self.take()) is None:
            self.read_some()
        return message
