"""Finds the credentials for GCS where Google's libraries do."""

from typing import Any

import google.auth
import google.auth.credentials
import google.auth.transport.requests

from outlast.storage.cloud.access import Access, Credentials, any_set

_FOR_OBSTORE = (
    "SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
    "GOOGLE_SKIP_SIGNATURE",
)
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def find_access() -> Access:
    if any_set(*_FOR_OBSTORE):
        return Access()
    # Given the scopes, ``default`` would also look the project up, which takes another permission.
    found = google.auth.credentials.with_scopes_if_required(google.auth.default()[0], _SCOPES)

    def fetch() -> dict[str, Any]:
        if not found.valid:
            found.refresh(google.auth.transport.requests.Request())
        return {"token": found.token}

    return Access(credentials=Credentials(fetch))
