"""The container that ``torch.save`` writes: a zip, or in its old format a row of pickles.

``zipfile`` parses the directory. Members are streamed here, because ``ZipFile.open`` refuses the
files that torch writes with CRCs turned off, and is slower. The checks of the directory are for
damage that ``zipfile`` accepts and torch's own reader does not.
"""

import contextlib
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from outlast.checkpoints.shards import ITEM_BYTES
from outlast.verification.readers import pickles, trees
from outlast.verification.readers.files import (
    CHUNK_BYTES,
    MAX_METADATA_BYTES,
    Damage,
    PastLimit,
    Source,
    clip,
    too_large,
)
from outlast.verification.readers.pickles import InertObject

ZIP_MAGIC = b"PK\x03\x04"
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENTRY = struct.Struct("<28x3H12x")  # The lengths of what follows it.
_END = struct.Struct("<4s4H10x")  # After the magic: two disk numbers, and two counts of members.
_END_64 = struct.Struct("<4s12x2I2Q16x")
_LOCATOR = struct.Struct("<8xQI")
_MAX_EXPANSION = 100
_UNSUPPORTED_FLAGS = 0x2061  # Encrypted or patched.
_FOLDER_ATTRIBUTE = 0x10  # torch reads no bytes for such a member, and says nothing.
_DTYPES = {
    "Bool": "BOOL", "Byte": "U8", "Char": "I8", "Short": "I16", "Int": "I32", "Long": "I64",
    "Half": "F16", "BFloat16": "BF16", "Float": "F32", "Double": "F64", "ComplexFloat": "C64",
    "Untyped": "U8", "QInt8": "I8", "QUInt8": "U8", "QInt32": "I32", "QUInt4x2": "U8",
    "QUInt2x4": "U8", "ComplexDouble": "C128",
}  # fmt: skip
_INNER = ("_local_tensor", "_modules", "_parameters", "_buffers")  # No part of a state dict's keys.
_NEWER_DTYPES = {"torch.float8_e4m3fn": "F8_E4M3", "torch.float8_e5m2": "F8_E5M2"}
_ITEM_BYTES = ITEM_BYTES | {"C128": 16}


class ArchiveMember(NamedTuple):
    name: str  # Without the archive's top folder.
    start: int
    end: int  # Where the next begins.
    info: zipfile.ZipInfo


class StorageRef(NamedTuple):
    """A storage that the pickle refers to. ``dtype`` is empty if it is unknown here."""

    key: str
    dtype: str
    size_bytes: int


class TensorView(NamedTuple):
    """A tensor, and the bytes of its storage from its first element to its last."""

    stored: StorageRef
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int
    strides: tuple[int, ...]


def is_old_format(head: bytes) -> bool:
    return head[:1] == b"\x80" and _OLD_MAGIC.to_bytes(10, "little") in head[:32]


class Archive:
    """Reads the directory of the archive that lies between ``start`` and ``end``."""

    def __init__(self, source: Source, start: int, end: int) -> None:
        self._source, self._start, self._end = source, start, end
        self.members: dict[str, ArchiveMember] = {}
        self._old_offsets: dict[str, int] = {}
        if start == end:
            raise Damage("is empty")
        head = source.read(start, min(32, end - start))
        self.old = is_old_format(head)
        if not self.old:
            if not head.startswith(ZIP_MAGIC):
                raise Damage("does not begin as torch.save's files do")
            self._read_directory()
        self.has_crcs = any(member.info.CRC for member in self.members.values())

    def _read_directory(self) -> None:
        try:
            with zipfile.ZipFile(Window(self._source, self._start, self._end)) as archive:
                infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
                ends = [*(info.header_offset for info in infos[1:]), archive.start_dir]
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error):
            raise Damage("is cut short, or its zip directory is damaged") from None
        if not infos or infos[0].header_offset != 0 or ends[-1] < infos[-1].header_offset:
            raise Damage("has a damaged zip directory")
        self._check_lengths(self._start + ends[-1], len(infos))
        self._check_end_records(len(infos))
        for info, end in zip(infos, ends, strict=True):
            name = info.filename.partition("/")[2]
            if info.filename.endswith("/") and not info.file_size:
                continue
            if (
                name in self.members
                or info.header_offset + _LOCAL_HEADER.size + info.compress_size > end
                or info.flag_bits & _UNSUPPORTED_FLAGS
                or info.external_attr & _FOLDER_ATTRIBUTE
                or info.volume
                or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                or (not info.compress_type and info.compress_size != info.file_size)
            ):
                raise Damage(f"has a damaged zip directory: see its entry {clip(name)}")
            start = self._start + info.header_offset
            self.members[name] = ArchiveMember(name, start, self._start + end, info)
        expanded = sum(info.file_size for info in infos)
        if expanded > _MAX_EXPANSION * (self._end - self._start) + 2**16:
            raise PastLimit(f"is compressed past the limit of {_MAX_EXPANSION} to 1")
        if "data.pkl" not in self.members:
            raise Damage("is a zip without torch.save's data.pkl")
        if "version" not in self.members and ".data/version" not in self.members:
            raise Damage("is a zip without torch.save's version record")

    def _check_lengths(self, start: int, count: int) -> None:
        """``zipfile`` lets the directory's last entry run past its end."""
        directory, at = self._source.read(start, self._end - start), 0
        for _ in range(count):
            at += _ENTRY.size + sum(_ENTRY.unpack_from(directory, at))
        if not directory.startswith((b"PK\x05\x06", b"PK\x06\x06"), at):
            raise Damage("has a damaged zip directory: see its last entry")

    def _check_end_records(self, count: int) -> None:
        """``zipfile`` overlooks these fields, and torch's reader refuses a file for them."""
        length = min(_END.size + _LOCATOR.size + _END_64.size, self._end - self._start)
        tail = self._source.read(self._end - length, length)
        magic, *fields = _END.unpack(tail[-_END.size :])
        if magic != b"PK\x05\x06":
            return  # There is a comment after it, so some other tool wrote this zip.
        if tail[_END_64.size :].startswith(b"PK\x06\x07"):
            magic, *fields = _END_64.unpack_from(tail)
            at = self._end - self._start - length
            if _LOCATOR.unpack_from(tail, _END_64.size) != (at, 1) or magic != b"PK\x06\x06":
                fields = []
        if fields != [0, 0, count, count]:
            raise Damage("has a damaged zip directory: see its last record")

    def stream(self, source: Source, member: ArchiveMember) -> Iterator[memoryview | bytes]:
        """A member's contents. The CRC is judged after the last chunk."""
        info = member.info
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(
            source.read(member.start, _LOCAL_HEADER.size)
        )
        at = member.start + _LOCAL_HEADER.size
        start = at + name_length + extra_length
        name = info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
        fits = magic == ZIP_MAGIC and start + info.compress_size <= member.end
        if not fits or source.read(at, name_length) != name:
            raise Damage(f"is damaged: the zip header of {clip(member.name)} is wrong")
        chunks = source.chunks(start, info.compress_size)
        crc = 0
        for chunk in _inflated(chunks, member) if info.compress_type else chunks:
            crc = crc32(chunk, crc)
            yield chunk
        if self.has_crcs and crc != info.CRC:
            raise Damage(f"is damaged: the CRC of {clip(member.name)} does not match")

    def check(self, source: Source, member: ArchiveMember) -> None:
        for _ in self.stream(source, member):
            pass

    def extent(self, stored: StorageRef) -> tuple[int, int]:
        """Where a storage lies in the file. Like ``chunks``, only after ``load``."""
        if self.old:
            return (start := self._old_offsets[stored.key]), start + stored.size_bytes
        return self.members[f"data/{stored.key}"][1:3]

    def chunks(self, source: Source, stored: StorageRef) -> Iterator[memoryview | bytes]:
        if self.old:
            return source.chunks(self._old_offsets[stored.key], stored.size_bytes)
        return self.stream(source, self.members[f"data/{stored.key}"])

    def _contents(self, member: ArchiveMember) -> bytes:
        if (size := member.info.file_size) > MAX_METADATA_BYTES:
            raise too_large(size)
        return b"".join(map(bytes, self.stream(self._source, member)))

    def load(self) -> Any:
        """The saved value, inert, once every storage that it needs is found at its size."""
        storages: dict[str, StorageRef] = {}

        def persistent(reference: Any) -> object:
            match reference:
                case ("storage", InertObject(name=kind), str(key), _, count, *_) if (
                    trees.is_count(count) and len(key) < 100
                ):
                    dtype = _DTYPES.get(kind.rpartition(".")[2].removesuffix("Storage"), "")
                    stored = StorageRef(key, dtype, count * _ITEM_BYTES.get(dtype, 1))
                    storages.setdefault(key, stored)
                    return stored
                case ("module", InertObject() as module, *_) if self.old:
                    return module
            raise Damage("has a pickle that refers to a storage in an unknown way")

        if self.old:
            return self._with_tensors(self._load_old(persistent, storages))
        value = pickles.load(self._contents(self.members["data.pkl"]), persistent)
        for key, dtype, size_bytes in storages.values():
            if (member := self.members.get(f"data/{key}")) is None:
                raise Damage(f"lacks the storage data/{key}")
            if dtype and member.info.file_size != size_bytes:
                found = member.info.file_size
                raise Damage(f"has {found} bytes instead of {size_bytes} in data/{key}")
        return self._with_tensors(value)

    def _load_old(self, persistent: Any, storages: dict[str, StorageRef]) -> Any:
        """Nothing says how long the pickles are, so ever more is read until they fit."""
        length, most = 2**16, min(self._end - self._start, MAX_METADATA_BYTES)
        while True:
            data, at, parts = self._source.read(self._start, min(length, most)), 0, []
            try:
                for _ in ("magic", "protocol", "system", "value", "keys"):
                    part, at = pickles.load_from(data, at, persistent)
                    parts.append(part)
                break
            except pickles.CutShort:
                if length >= self._end - self._start == most:
                    raise
                if length >= most:
                    raise PastLimit("has a pickle that runs past the limit of 256 MiB") from None
                length *= 8
        value, keys = parts[3:]
        named = type(keys) is list and all(type(key) is str and len(key) < 100 for key in keys)
        if not named or sorted(keys) != sorted(storages):
            raise Damage("does not hold the storages that its pickle needs")
        at += self._start
        for key in keys:
            self._old_offsets[key] = at + 8
            at += 8 + storages[key].size_bytes
        if at > self._end:
            raise Damage(f"is cut short: {at - self._end} bytes are missing")
        return value

    def _with_tensors(self, value: Any) -> Any:
        """Puts a ``Tensor`` where the pickle would rebuild one, as far as keys can reach."""
        root = [value]
        pending, seen = [root], {id(root)}
        while pending:
            node: Any = pending.pop()
            for item in node.values() if type(node) is dict else node:
                if type(item) is InertObject and (tensor := self._tensor(item)) is not None:
                    item.entries = tensor
                elif (
                    type(item := trees.unwrap(item)) in (dict, list, tuple) and id(item) not in seen
                ):
                    seen.add(id(item))
                    pending.append(item)
        return value

    def _tensor(self, record: InertObject) -> trees.Tensor | None:
        if (found := _rebuilt(record)) is None:
            return None
        name, (stored, offset, sizes, *_) = found
        shape = trees.dimensions(sizes)
        if name.endswith("_v3"):  # Its storage counts bytes, whatever the type.
            return trees.Tensor("", shape)

        def read(length: int) -> bytes:
            start = offset * length
            if start + length > stored.size_bytes:
                raise Damage(f"has a tensor that lies outside its storage data/{stored.key}")
            if self.old:
                return self._source.read(self._old_offsets[stored.key] + start, length)
            data = self._contents(self.members[f"data/{stored.key}"])[start : start + length]
            return data.ljust(length, b"\0")

        return trees.Tensor(stored.dtype, shape, read)


def _rebuilt(record: InertObject) -> tuple[str, tuple[Any, ...]] | None:
    """Of a record that stands for a tensor: its function, and (storage, offset, shape, ...)."""
    name, args = record.name, record.args
    if name == "torch._tensor._rebuild_from_type_v2" and args and len(args) > 2:
        name, args = getattr(args[0], "name", ""), args[2]
    elif (
        name.startswith("torch._utils._rebuild_parameter") and args and type(args[0]) is InertObject
    ):
        name, args = args[0].name, args[0].args
    if not name.startswith("torch._utils._rebuild_") or type(args) is not tuple or len(args) < 3:
        return None
    if type(args[0]) is StorageRef and trees.is_count(args[1]):
        return name, args
    return None


def _view(name: str, args: tuple[Any, ...]) -> TensorView:
    stored, offset, shape = args[0], args[1], trees.dimensions(args[2])
    dtype = stored.dtype
    if name.endswith("_v3"):
        dtype = _NEWER_DTYPES.get(getattr(args[6], "name", ""), "") if args[6:] else ""
    strides = trees.dimensions(args[3]) if args[3:] else ()
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=False))
    count, width = 0 if 0 in shape else last + 1, _ITEM_BYTES.get(dtype, 1)
    return TensorView(stored, dtype, shape, offset * width, (offset + count) * width, strides)


def view_of(value: Any) -> TensorView | None:
    """None unless the saved value is a plain tensor."""
    found = _rebuilt(value) if type(value) is InertObject else None
    return _view(*found) if found and "_rebuild_tensor" in found[0] else None


def views(value: Any) -> Iterator[tuple[str, TensorView]]:
    """Each tensor in a saved value, with its key."""
    pending, seen = [("", value)], set()
    while pending:
        path, node = pending.pop()
        if type(node) not in (InertObject, dict, list, tuple) or id(node) in seen:
            continue
        seen.add(id(node))
        if type(node) is InertObject and (found := _rebuilt(node)):
            yield path, _view(*found)
        elif type(node) is InertObject:
            pending += [(path, part) for part in (*(node.args or ()), node.state, node.entries)]
        else:
            for name, item in trees.branches(node):
                inner = path if name in _INNER else clip(f"{path}.{name}" if path else name)
                pending.append((inner, item))


def tensor_names(value: Any) -> dict[str, str]:
    """By member, the key of a tensor that lies in it."""
    with contextlib.suppress(Damage):
        return {f"data/{view.stored.key}": path for path, view in views(value)}
    return {}


def _inflated(chunks: Iterator[memoryview], member: ArchiveMember) -> Iterator[bytes]:
    """torch.save does not compress, but torch.load takes an archive that was zipped again."""
    inflater, left = zlib.decompressobj(-zlib.MAX_WBITS), member.info.file_size
    try:
        for chunk in chunks:
            data = inflater.decompress(chunk, CHUNK_BYTES)
            while data and (left := left - len(data)) >= 0:
                yield data
                data = inflater.decompress(inflater.unconsumed_tail, CHUNK_BYTES)
            if left < 0 or inflater.eof:
                break
    except zlib.error:
        left = -1
    if left:
        raise Damage(f"is damaged: {clip(member.name)} does not decompress")


class Window(io.RawIOBase):
    """A part of a file, as the file that ``zipfile`` wants."""

    def __init__(self, source: Source, start: int, end: int) -> None:
        self._source, self._start, self._size, self._at = source, start, end - start, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._size)[whence]
        if at < 0:
            raise OSError("before the start")
        self._at = at
        return at

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._at, 0)
        size = left if size is None or size < 0 else min(size, left)
        data = self._source.read(self._start + self._at, size) if size else b""
        self._at += size
        return data
