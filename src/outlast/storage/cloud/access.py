"""What it takes to reach a bucket, as each cloud's module finds it."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

_KEEP_S = 60.0
_OBSTORE_RENEWS_BEFORE_S = 300.0


class Credentials:
    """Asks a cloud's library each minute, which renews what is about to run out.

    That library has its own ways to keep a token. obstore's adapters do not follow them: the one
    for boto3 keeps for 30 minutes what may run out in 10.
    """

    def __init__(self, fetch: Callable[[], dict[str, Any]]) -> None:
        self._fetch = fetch
        self._fetched, self._due_at = fetch(), time.monotonic() + _KEEP_S

    def __call__(self) -> dict[str, Any]:
        """For obstore, which may call it in the middle of an upload."""
        if time.monotonic() >= self._due_at:
            # If their service is down, the old ones may still do. If they do not, the store refuses
            # them, and the search for new ones tells what is wrong.
            with contextlib.suppress(Exception):
                self._fetched = self._fetch()
            self._due_at = time.monotonic() + _KEEP_S
        lasts = timedelta(seconds=self._due_at - time.monotonic() + _OBSTORE_RENEWS_BEFORE_S)
        return self._fetched | {"expires_at": datetime.now(UTC) + lasts}


@dataclass(frozen=True)
class Access:
    """It adds to the variables that obstore reads."""

    config: dict[str, Any] = field(default_factory=dict)
    client_options: dict[str, Any] = field(default_factory=dict)
    credentials: Credentials | None = None


def any_set(*variables: str) -> bool:
    return any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in variables)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
