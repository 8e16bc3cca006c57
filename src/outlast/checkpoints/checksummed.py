"""A stored JSON document with its format version and its own checksum."""

import functools
from typing import Any

import msgspec
import xxhash

from outlast.errors import CheckpointError, UsageError

FORMAT_VERSION = 2
MAX_BYTES = 256 * 2**20


class NewerFormat(UsageError):
    """The file is not damaged, so falling back to an older checkpoint would lose good work."""

    @classmethod
    def of(cls, path: str, found: int, known: int) -> "NewerFormat":
        return cls(
            f"{path} has format version {found}, and this Outlast reads up to {known}."
            " Upgrade Outlast."
        )


class _Envelope(msgspec.Struct):
    version: int
    xxh3: str
    body: msgspec.Raw


@functools.cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    """Cached: making a decoder for a union takes longer than decoding a journal record."""
    return msgspec.json.Decoder(kind)


def _checksum(version: int, body: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(body, seed=version % 2**32)


def encode(document: object) -> bytes:
    body = msgspec.json.encode(document)
    envelope = _Envelope(FORMAT_VERSION, _checksum(FORMAT_VERSION, body), msgspec.Raw(body))
    return msgspec.json.encode(envelope) + b"\n"


def decode(data: bytes, kind: Any, path: str) -> Any:
    """Decodes a document of the type ``kind``; errors name ``path``."""
    try:
        envelope = _decoder(_Envelope).decode(data)
        body = bytes(envelope.body)
        if envelope.xxh3 != _checksum(envelope.version, body):
            raise CheckpointError(f"{path} is damaged: its checksum does not match")
        if envelope.version > FORMAT_VERSION:
            raise NewerFormat.of(path, envelope.version, FORMAT_VERSION)
        return _decoder(kind).decode(body)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
