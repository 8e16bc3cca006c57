"""The leader's lease in etcd: one key, which etcd deletes when the renewals stop."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import msgspec

from outlast.checkpoints.journal.records import Leader
from outlast.errors import UsageError
from outlast.net.endpoints import Endpoint


class EtcdLease:
    """Every method blocks, and fails with ``OSError``."""

    def __init__(self, endpoint: Endpoint, rdzv_id: str, options: dict[str, str], lease_s: float):
        try:
            import etcd3gw
        except ImportError:
            raise UsageError("--rdzv-backend etcd needs Outlast's `etcd` extra (etcd3gw)") from None
        self._endpoint = endpoint
        self._key = f"{options.get('etcd_prefix', '/outlast').rstrip('/')}/{rdzv_id}/leader"
        self._ttl_s = max(math.ceil(lease_s), 2)
        self._lease: Any = None
        self._client = etcd3gw.Etcd3Client(
            host=endpoint.host,
            port=endpoint.port,
            protocol=options.get("protocol", "http"),
            ca_cert=options.get("cacert") or options.get("ca_cert"),
            cert_cert=options.get("cert") or options.get("ssl_cert"),
            cert_key=options.get("key") or options.get("ssl_cert_key"),
            timeout=max(lease_s / 3, 1),
            api_path="/v3/",
        )
        self._client.session.trust_env = False  # Never reach etcd through the user's web proxy.

    def observe(self) -> Leader | None:
        with self._errors():
            values = self._client.get(self._key)
        try:
            return msgspec.json.decode(values[0], type=Leader) if values else None
        except msgspec.MsgspecError:
            raise UsageError(f"etcd's key {self._key} is not Outlast's") from None

    def acquire(self, leader: Leader) -> bool:
        with self._errors():
            self._lease = self._client.lease(self._ttl_s)
            if self._client.create(self._key, msgspec.json.encode(leader), lease=self._lease):
                return True
        self.resign()
        return False

    def renew(self) -> bool:
        with self._errors():
            return self._lease is not None and bool(self._lease.refresh() > 0)

    def resign(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            with contextlib.suppress(OSError), self._errors():  # It runs out anyway.
                lease.revoke()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        from etcd3gw.exceptions import Etcd3Exception

        try:
            yield
        except (Etcd3Exception, ValueError, KeyError) as error:
            raise OSError(
                f"etcd at {self._endpoint} does not answer ({type(error).__name__})"
            ) from None
