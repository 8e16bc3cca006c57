"""DCP items that were compressed whole. Reading them takes ``zstandard``, as writing them did."""

import contextlib
import functools
import importlib.util
import io
import tempfile
from collections.abc import Iterator

from outlast.errors import Unreadable
from outlast.verification.readers.files import CHUNK_BYTES, Damage, Source

_ZSTD = "stream.zstd/1"


@functools.lru_cache(100)
def unsupported(transforms: tuple[str, ...]) -> str | None:
    """What has to go unchecked in items with these transforms, if anything."""
    if transforms not in ((), (_ZSTD,)):
        return f"the contents of DCP items with the transforms {', '.join(transforms)}"
    if transforms and importlib.util.find_spec("zstandard") is None:
        return "the contents of compressed DCP items: install the package zstandard"
    return None


@contextlib.contextmanager
def decompressed(source: Source, start: int, end: int, most: int) -> Iterator[Source]:
    """A zip is read from its end, so a large item passes through a temporary file."""
    import zstandard

    with tempfile.SpooledTemporaryFile(CHUNK_BYTES) as file:

        class Bounded(io.BytesIO):
            def write(self, data: bytes) -> int:  # type: ignore[override]
                if file.tell() + len(data) > most:
                    raise Damage("has an item that decompresses to more than it can hold")
                return file.write(data)

        def fetch(offset: int, buffer: memoryview) -> None:
            file.seek(offset)
            file.readinto(buffer)

        try:
            writer = zstandard.ZstdDecompressor().stream_writer(Bounded(), closefd=False)
            for chunk in source.chunks(start, end - start):
                writer.write(chunk)
        except zstandard.ZstdError:
            raise Damage("is damaged: an item does not decompress") from None
        except OSError as error:
            raise Unreadable(f"no temporary file for a compressed item: {error}") from None
        yield Source(fetch, file.tell())
