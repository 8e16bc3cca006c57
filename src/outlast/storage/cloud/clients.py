"""obstore's clients for one URL, with the credentials that the cloud's own tools would use."""

import errno
import math
import os
import threading
import time
from datetime import timedelta
from typing import Any

import obstore.exceptions
import obstore.store

from outlast.storage.base import Unavailable
from outlast.storage.cloud.access import Access, first_line
from outlast.storage.cloud.failures import Refused

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
# obstore reads these from variables, but only if it is given no client options at all.
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "default_content_type"),
    *("http1_only", "http2_only", "pool_idle_timeout", "pool_max_idle_per_host", "user_agent"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "randomize_addresses", "timeout"),
)
_REQUEST_S = 1800.0  # For a whole request, however steadily its answer comes.
_SIGNATURE_S = 240.0  # For which obstore may send a part again, with its first signature.
_LOOK_AGAIN_S = 10.0


class _Bucket:
    """Its access is found once in a process, since that may run a program or ask a service."""

    def __init__(self, scheme: str, name: str) -> None:
        self._scheme, self._name = scheme, name
        self._lock = threading.Lock()
        self._access: Access | None = None
        self._renewed_at = -math.inf

    def access(self) -> Access:
        if (access := self._access) is not None:
            return access
        with self._lock:
            self._access = self._access or self._find(None)
            return self._access

    def renew(self, refusal: Refused, since: float) -> bool:
        """Returns whether there is an access that a request begun at ``since`` has not used."""
        with self._lock:
            if self._renewed_at < since - _LOOK_AGAIN_S:
                self._access = self._find(refusal)
                self._renewed_at = time.monotonic()
            return self._renewed_at > since

    def _find(self, refusal: Refused | None) -> Access:
        where = f"{self._scheme}://{self._name}"
        try:
            if self._scheme == "s3":
                from outlast.storage.cloud import s3

                return s3.find_access(self._name, refusal, self._access)
            if self._scheme == "gs":
                from outlast.storage.cloud import gcs

                return gcs.find_access()
            from outlast.storage.cloud import azure

            return azure.find_access()
        except ImportError as error:
            why = f"It needs {error.name}, which is in Outlast's `cloud` extra"
            raise OSError(errno.ENOPKG, why, where) from None
        except Exception as error:  # Each library has errors of its own.
            kind = OSError if self._access is None else Unavailable
            raise kind(errno.EACCES, f"No credentials: {first_line(error)}", where) from None


_buckets: dict[tuple[Any, ...], _Bucket] = {}
os.register_at_fork(after_in_child=_buckets.clear)


class Clients:
    def __init__(self, url: str) -> None:
        self._url = url
        scheme, _, rest = url.partition("://")
        name, self._prefix = rest.partition("/")[0], _PREFIXES[scheme]
        variables = [each for each in os.environ.items() if each[0].startswith(self._prefix)]
        self._bucket = _buckets.setdefault((scheme, name, *variables), _Bucket(scheme, name))
        self._made: dict[tuple[float, bool], tuple[Access, Any]] = {}

    def get(self, silence_s: float, *, in_parts: bool) -> Any:
        """A client whose requests fail when nothing has come for ``silence_s``."""
        access = self._bucket.access()
        made = self._made.get((silence_s, in_parts))
        if made is None or made[0] is not access:
            made = self._made[silence_s, in_parts] = access, self._make(access, silence_s, in_parts)
        return made[1]

    def renew_access(self, refusal: Refused, *, since: float) -> bool:
        """Looks for credentials and the region again. Returns whether to try once more."""
        return self._bucket.renew(refusal, since)

    def _make(self, access: Access, silence_s: float, in_parts: bool) -> Any:
        given = {name: os.environ.get(self._prefix + name.upper()) for name in _CLIENT_OPTIONS}
        options: Any = {"timeout": timedelta(seconds=_REQUEST_S)} | access.client_options
        options |= {name: value for name, value in given.items() if value}
        options["read_timeout"] = timedelta(seconds=silence_s)
        # A part that fails is sent again for a short while, and one that stalls, once. Then the
        # whole upload fails, and begins again.
        retries: Any = {
            "max_retries": 10 if in_parts else 0,
            "retry_timeout": timedelta(seconds=min(1.5 * silence_s, _SIGNATURE_S)),
            "backoff": {
                "init_backoff": timedelta(seconds=0.2),
                "max_backoff": timedelta(seconds=5),
                "base": 3,
            },
        }
        try:
            return obstore.store.from_url(
                self._url,
                client_options=options,
                retry_config=retries,
                credential_provider=access.credentials,  # type: ignore[arg-type]
                **access.config,
            )
        except (obstore.exceptions.BaseError, ValueError) as error:
            raise OSError(errno.EINVAL, first_line(error), self._url) from None
