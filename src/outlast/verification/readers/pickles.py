"""Reading a pickle as data. Nothing is imported or called: every object is an ``InertObject``.

Python's own unpickler is no help even with ``find_class`` replaced. It sizes its memo by an index
from the file, and hashes keys that nest without end, so that a few bytes exhaust or crash it. Here
every opcode takes time and memory in proportion to its own length.
"""

import codecs
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any

from outlast.verification.readers.files import Damage, PastLimit

MAX_DEPTH = 100
MAX_OPCODES = 100_000_000
_STRETCH_OPCODES = 4_000_000
_MAX_KEY_LENGTH = 4096
_MAX_INTEGER_BYTES = 1024


class CutShort(Damage):
    pass


class InertObject:
    """A class or function by its name; with ``args``, the call of one and what was put in it."""

    __slots__ = ("args", "entries", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.entries: Any = None  # A dict or a list, if it was filled like one.

    def __getitem__(self, field: str) -> Any:
        """An attribute of the object, or None."""
        return self.state.get(field) if type(self.state) is dict else None


_NUMBERS = {
    code[0]: struct.Struct(layout)
    for code, layout in {
        pickle.BININT: "<i", pickle.BININT2: "<H", pickle.BINFLOAT: ">d",
    }.items()
}  # fmt: skip
_CONSTANTS = {
    pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False,
    pickle.EMPTY_TUPLE[0]: (),
}  # fmt: skip


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _old_text(data: bytes) -> str:
    return data.decode("latin-1")


def _integer(data: bytes) -> object:
    if len(data) > _MAX_INTEGER_BYTES:
        return InertObject("int", (data,))
    return int.from_bytes(data, "little", signed=True)


def _decimal(line: bytes) -> int:
    if len(line) > _MAX_INTEGER_BYTES:
        raise ValueError("an integer is too long")
    return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))


_SIZED: dict[int, tuple[int, Callable[[bytes], object]]] = {  # The length's width, and the type.
    pickle.SHORT_BINUNICODE[0]: (1, _text), pickle.BINUNICODE[0]: (4, _text),
    pickle.BINUNICODE8[0]: (8, _text), pickle.SHORT_BINBYTES[0]: (1, bytes),
    pickle.BINBYTES[0]: (4, bytes), pickle.BINBYTES8[0]: (8, bytes),
    pickle.BYTEARRAY8[0]: (8, bytes), pickle.SHORT_BINSTRING[0]: (1, _old_text),
    pickle.BINSTRING[0]: (4, _old_text), pickle.LONG1[0]: (1, _integer),
    pickle.LONG4[0]: (4, _integer),
}  # fmt: skip
_LINES: dict[int, Callable[[bytes], object]] = {
    pickle.INT[0]: _decimal, pickle.LONG[0]: _decimal, pickle.FLOAT[0]: float,
    pickle.STRING[0]: lambda line: _old_text(line[1:-1]),
    pickle.UNICODE[0]: lambda line: codecs.decode(line, "raw-unicode-escape"),
}  # fmt: skip


def load(data: bytes, persistent: Callable[[Any], object] | None = None) -> Any:
    return load_from(data, 0, persistent)[0]


def load_from(
    data: bytes, start: int, persistent: Callable[[Any], object] | None = None
) -> tuple[Any, int]:
    """The value and where it ends. ``persistent`` stands in for what is stored outside it."""
    machine = _Machine(data, start, persistent)
    try:
        value = machine.run()
    except (IndexError, KeyError, ValueError, TypeError, struct.error):
        if machine.at >= len(data):
            raise CutShort("has a pickle that is cut short") from None
        raise Damage(f"has a pickle that is malformed near byte {machine.at}") from None
    machine.memo.clear()
    _limit_depth(value)
    return value, machine.at


class _Machine:
    def __init__(self, data: bytes, at: int, persistent: Callable[[Any], object] | None) -> None:
        self.data, self.at, self.persistent = data, at, persistent
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> Any:
        """Gives up as soon as the rest, if it is as dense as the last stretch, is too much."""
        left = MAX_OPCODES
        while True:
            start = self.at
            if self.stops_within(_STRETCH_OPCODES):
                return self.stack[-1]
            left -= _STRETCH_OPCODES
            if (len(self.data) - self.at) * _STRETCH_OPCODES > left * (self.at - start):
                raise PastLimit(f"has a pickle past the limit of {MAX_OPCODES:,} opcodes")

    def stops_within(self, opcodes: int) -> bool:
        """The commonest opcodes are inline: a large job's metadata has tens of millions."""
        data, at, stack, memo = self.data, self.at, self.stack, self.memo
        try:
            for _ in range(opcodes):
                code = data[at]
                at += 1
                if code == 0x94:  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                elif code == 0x68:  # BINGET
                    at += 1
                    stack.append(memo[data[at - 1]])
                elif code == 0x4B:  # BININT1
                    at += 1
                    stack.append(data[at - 1])
                elif code == 0x71:  # BINPUT
                    at += 1
                    memo[data[at - 1]] = stack[-1]
                elif code == 0x6A:  # LONG_BINGET
                    at += 4
                    stack.append(memo[int.from_bytes(data[at - 4 : at], "little")])
                elif code in _CONSTANTS:
                    stack.append(_CONSTANTS[code])
                elif code in _NUMBERS:
                    layout = _NUMBERS[code]
                    at += layout.size
                    stack.append(layout.unpack_from(data, at - layout.size)[0])
                elif code == 0x2E:  # STOP
                    return True
                else:
                    self.at = at
                    try:
                        _OPCODES[code](self, code)
                    finally:
                        at, stack = self.at, self.stack
        finally:
            self.at = at
        return False

    def take(self, length: int) -> bytes:
        self.at += length
        if self.at > len(self.data):
            raise IndexError
        return self.data[self.at - length : self.at]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def line(self) -> bytes:
        end = self.data.find(b"\n", self.at)
        return self.take((end if end >= 0 else len(self.data)) + 1 - self.at)[:-1]

    def marked(self) -> list[Any]:
        items, self.stack = self.stack, self.marks.pop()
        return items

    def popped(self, count: int) -> list[Any]:
        items = self.stack[-count:]
        if len(items) < count:
            raise IndexError
        del self.stack[-count:]
        return items

    def push(self, value: object) -> None:
        self.stack.append(value)

    def mark(self) -> None:
        if len(self.marks) > MAX_DEPTH:
            raise _too_deep()
        self.marks.append(self.stack)
        self.stack = []

    def filling(self, kind: type) -> Any:
        target = self.stack[-1]
        if type(target) is InertObject and target.args is not None:
            if target.entries is None:
                target.entries = kind()
            target = target.entries
        if type(target) is not kind:
            raise TypeError
        return target

    def append(self, items: list[Any]) -> None:
        self.filling(list).extend(items)

    def update(self, items: list[Any]) -> None:
        self.filling(dict).update(_pairs(items))

    def build(self) -> None:
        state = self.stack.pop()
        if type(self.stack[-1]) is not InertObject:
            raise TypeError
        self.stack[-1].state = state

    def remember(self, index: int) -> None:
        if not 0 <= index < 2**32:
            raise ValueError
        self.memo[index] = self.stack[-1]

    def outside(self, reference: object) -> None:
        if self.persistent is None:
            raise ValueError
        self.push(self.persistent(reference))

    def protocol(self) -> None:
        if self.number(1) > 5:
            raise ValueError


def _pairs(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(map(_key, items[::2]), items[1::2], strict=True)


def _key(key: Any) -> object:
    """Keys whose hashing or comparing could be made slow count by identity."""
    kind = type(key)
    if kind is InertObject or key is None or kind in (bool, float):
        return key
    if (kind is str and len(key) <= _MAX_KEY_LENGTH) or (kind is int and abs(key) < 2**63):
        return key
    return InertObject("key", (key,))


def _named(module: object, name: object) -> InertObject:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise ValueError
    return InertObject(f"{module}.{name}")


def _called(function: object, args: object, *_: object) -> InertObject:
    if type(function) is not InertObject or type(args) is not tuple:
        raise TypeError
    return InertObject(function.name, args)


def _instance(items: list[Any]) -> InertObject:
    return _called(items[0], tuple(items[1:]))


def _after_mark(make: Callable[[list[Any]], object]) -> Callable[[_Machine, int], object]:
    return lambda m, _: m.push(make(m.marked()))


def _global(m: _Machine) -> InertObject:
    return _named(_text(m.line()), _text(m.line()))


_BY_NAME: dict[bytes, Callable[[_Machine, int], object]] = {
    pickle.PROTO: lambda m, _: m.protocol(),
    pickle.FRAME: lambda m, _: m.take(8),
    pickle.MARK: lambda m, _: m.mark(),
    pickle.POP: lambda m, _: m.stack.pop() if m.stack else m.marked(),
    pickle.POP_MARK: lambda m, _: m.marked(),
    pickle.DUP: lambda m, _: m.push(m.stack[-1]),
    pickle.GET: lambda m, _: m.push(m.memo[_decimal(m.line())]),
    pickle.PUT: lambda m, _: m.remember(_decimal(m.line())),
    pickle.LONG_BINPUT: lambda m, _: m.remember(m.number(4)),
    pickle.EMPTY_DICT: lambda m, _: m.push({}),
    pickle.EMPTY_LIST: lambda m, _: m.push([]),
    pickle.EMPTY_SET: lambda m, _: m.push([]),  # As a list: its members are never hashed.
    pickle.TUPLE1: lambda m, _: m.push(tuple(m.popped(1))),
    pickle.TUPLE2: lambda m, _: m.push(tuple(m.popped(2))),
    pickle.TUPLE3: lambda m, _: m.push(tuple(m.popped(3))),
    pickle.TUPLE: _after_mark(tuple),
    pickle.LIST: _after_mark(list),
    pickle.FROZENSET: _after_mark(list),
    pickle.DICT: _after_mark(lambda items: dict(_pairs(items))),
    pickle.OBJ: _after_mark(_instance),
    pickle.APPEND: lambda m, _: m.append(m.popped(1)),
    pickle.APPENDS: lambda m, _: m.append(m.marked()),
    pickle.ADDITEMS: lambda m, _: m.append(m.marked()),
    pickle.SETITEM: lambda m, _: m.update(m.popped(2)),
    pickle.SETITEMS: lambda m, _: m.update(m.marked()),
    pickle.GLOBAL: lambda m, _: m.push(_global(m)),
    pickle.STACK_GLOBAL: lambda m, _: m.push(_named(*m.popped(2))),
    pickle.INST: lambda m, _: m.push(_instance([_global(m), *m.marked()])),
    pickle.REDUCE: lambda m, _: m.push(_called(*m.popped(2))),
    pickle.NEWOBJ: lambda m, _: m.push(_called(*m.popped(2))),
    pickle.NEWOBJ_EX: lambda m, _: m.push(_called(*m.popped(3))),
    pickle.EXT1: lambda m, _: m.push(InertObject(f"extension {m.number(1)}")),
    pickle.EXT2: lambda m, _: m.push(InertObject(f"extension {m.number(2)}")),
    pickle.EXT4: lambda m, _: m.push(InertObject(f"extension {m.number(4)}")),
    pickle.BUILD: lambda m, _: m.build(),
    pickle.PERSID: lambda m, _: m.outside(_text(m.line())),
    pickle.BINPERSID: lambda m, _: m.outside(m.stack.pop()),
}
_OPCODES = (
    {code[0]: action for code, action in _BY_NAME.items()}
    | dict.fromkeys(_SIZED, lambda m, c: m.push(_SIZED[c][1](m.take(m.number(_SIZED[c][0])))))
    | dict.fromkeys(_LINES, lambda m, c: m.push(_LINES[c](m.line())))
)
_CONTAINERS = (dict, list, tuple, InertObject)


def _limit_depth(value: object) -> None:
    """Level by level, and each object once, however often it is shared."""
    level: list[Any] = [value] if type(value) in _CONTAINERS else []
    seen = {id(value)}
    for _ in range(MAX_DEPTH):
        inner = []
        for each in level:
            if type(each) is InertObject:
                each = (each.args, each.state, each.entries)
            for item in each.values() if type(each) is dict else each:
                if type(item) in _CONTAINERS and item and id(item) not in seen:
                    seen.add(id(item))
                    inner.append(item)
        if not (level := inner):
            return
    raise _too_deep()


def _too_deep() -> PastLimit:
    return PastLimit(f"has a pickle that is nested past the limit of {MAX_DEPTH}")
