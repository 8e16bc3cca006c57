"""A generation's rendezvous store: the keys through which torch's process groups meet.

It lives in the coordinator, so it needs no port, dies with no worker, and starts empty each time.
"""

from dataclasses import dataclass, field

from outlast.protocol.messages import StoreCall, StoreReply

Replies = list[tuple[str, StoreReply]]


@dataclass(slots=True)
class _Waiter:
    worker: str
    call: StoreCall
    values: list[bytes] = field(default_factory=list)  # Of its first keys, which have been set.


class RendezvousStore:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._waiters: dict[str, list[_Waiter]] = {}

    def handle(self, worker: str, call: StoreCall) -> Replies:
        """Returns the replies that are now due, by worker. ``set`` gets none."""
        key = call.keys[0] if call.keys else ""
        woken: Replies = []
        match call.operation:
            case "get":
                return self._get(_Waiter(worker, call))
            case "set":
                return self._set(key, call.values[0])
            case "add":
                answer = b"%d" % (_number(self._values.get(key, b"0")) + _number(call.values[0]))
                woken = self._set(key, answer)
            case "compare_set":
                expected, desired = call.values
                if self._values.get(key, b"") == expected:
                    woken = self._set(key, desired)
                answer = self._values.get(key, expected)
            case "check":
                answer = b"%d" % all(key in self._values for key in call.keys)
            case "delete":
                answer = b"%d" % (self._values.pop(key, None) is not None)
            case "count":
                answer = b"%d" % len(self._values)
        return [(worker, StoreReply(call.call, [answer])), *woken]

    def _get(self, waiter: _Waiter) -> Replies:
        keys, values = waiter.call.keys, waiter.values
        while len(values) < len(keys):
            if (key := keys[len(values)]) not in self._values:
                self._waiters.setdefault(key, []).append(waiter)
                return []
            values.append(self._values[key])
        return [(waiter.worker, StoreReply(waiter.call.call, values))]

    def _set(self, key: str, value: bytes) -> Replies:
        self._values[key] = value
        return [reply for waiter in self._waiters.pop(key, []) for reply in self._get(waiter)]


def _number(text: bytes) -> int:
    try:
        return int(text)
    except ValueError:  # A script added to a key that holds no number. That must not end the job.
        return 0
