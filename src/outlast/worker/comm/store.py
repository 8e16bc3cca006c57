"""torch's ``Store``, served by the coordinator. Unlike TCPStore's, its waits can be interrupted.

It also outlives rank 0, which a TCPStore does not.
"""

from datetime import timedelta

from torch.distributed import DistStoreError, Store  # type: ignore[attr-defined]

from outlast.protocol.messages import InitGroup
from outlast.worker.elastic_client import ElasticClient, Operation

_DEFAULT_TIMEOUT = timedelta(minutes=30)


class GenerationStore(Store):
    def __init__(self, client: ElasticClient, spec: InitGroup) -> None:
        super().__init__()
        self._client = client
        self._spec = spec
        # Saves a round trip: gloo gets each key right after waiting for it.
        self._fetched: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._fetched.pop(key, None)
        self._call("set", [key], [value])

    def get(self, key: str) -> bytes:
        value = self._fetched.pop(key, None)  # In one step: gloo may call from several threads.
        return self._call("get", [key], [])[0] if value is None else value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._fetched = dict(zip(keys, self._call("get", keys, [], timeout), strict=True))

    def add(self, key: str, value: int) -> int:
        return int(self._call("add", [key], [str(value)])[0])

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        return self._call("compare_set", [key], [expected_value, desired_value])[0]

    def check(self, keys: list[str]) -> bool:
        if not self._client.is_current(self._spec):
            return False  # NCCL's monitor thread calls this, and cannot handle an exception.
        return self._call("check", keys, [])[0] == b"1"

    def delete_key(self, key: str) -> bool:
        return self._call("delete", [key], [])[0] == b"1"

    def num_keys(self) -> int:
        return int(self._call("count", [], [])[0])

    def clone(self) -> "GenerationStore":
        return self

    def _call(
        self,
        operation: Operation,
        keys: list[str],
        values: list[str | bytes],
        timeout: timedelta | None = None,
    ) -> list[bytes]:
        timeout_s = (timeout or _DEFAULT_TIMEOUT).total_seconds()
        data = [value.encode() if isinstance(value, str) else bytes(value) for value in values]
        answer = self._client.call_store(self._spec, operation, list(keys), data, timeout_s)
        if answer is None:
            raise DistStoreError(f"no rank set {keys} within {timeout_s:g} s")
        return answer
