"""Messages on a socket: a 4-byte length, then MessagePack. Nothing received is ever executed."""

import struct
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

MAX_FRAME_BYTES = 64 * 2**20
_LENGTH = struct.Struct("<I")


class WireError(Exception):
    """The other end does not speak this protocol."""


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Frames(Generic[T]):
    """Cuts a byte stream into messages of one type, or of a union of tagged types."""

    def __init__(self, kind: Any, limit_bytes: int = MAX_FRAME_BYTES) -> None:
        self._buffer = bytearray()
        self.expect(kind, limit_bytes)

    def expect(self, kind: Any, limit_bytes: int = MAX_FRAME_BYTES) -> None:
        if kind not in _decoders:
            _decoders[kind] = msgspec.msgpack.Decoder(kind)
        self._decoder: msgspec.msgpack.Decoder[T] = _decoders[kind]
        self._limit_bytes = limit_bytes

    def feed(self, data: bytes) -> None:
        self._buffer += data

    @property
    def lacking_bytes(self) -> int:
        """How many must come before ``pop`` can get further."""
        known = len(self._buffer) >= _LENGTH.size
        length: int = _LENGTH.unpack_from(self._buffer)[0] if known else 0
        return _LENGTH.size + length - len(self._buffer)

    def pop(self) -> T | None:
        """The next message, if all of it has come."""
        if len(self._buffer) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(self._buffer)
        if length > self._limit_bytes:
            raise WireError(f"a message of {length} bytes is over the limit")
        end = _LENGTH.size + length
        if len(self._buffer) < end:
            return None
        body = self._buffer[_LENGTH.size : end]
        del self._buffer[:end]
        try:
            return self._decoder.decode(body)
        except (msgspec.MsgspecError, RecursionError, ValueError) as error:
            raise WireError(f"a message is malformed: {error}") from None


_decoders: dict[Any, msgspec.msgpack.Decoder[Any]] = {}
