"""Chooses the storage for a path or a URL."""

import re

from outlast.errors import UsageError
from outlast.storage.base import Storage, is_url
from outlast.storage.local import LocalStorage


def open_storage(location: str) -> Storage:
    if not is_url(location):
        return LocalStorage(location)
    if not re.match(r"(s3|gs|az)://[^/]", location):
        raise UsageError(
            f"{location}: a URL must begin with s3://, gs:// or az://, and then name a bucket."
            " For a local folder of that name, put ./ in front."
        )
    try:
        from outlast.storage.cloud.objects import CloudStorage
    except ImportError:
        raise UsageError(f"{location} needs Outlast's `cloud` extra") from None
    return CloudStorage(location)
