"""Finds the account and the credentials for Azure where its CLI and its libraries do."""

import configparser
import os
import time
from typing import Any

from outlast.storage.cloud.access import Access, Credentials, any_set

_FOR_OBSTORE = (
    *(f"AZURE_STORAGE_{kind}_KEY" for kind in ("ACCOUNT", "ACCESS", "MASTER", "SAS")),
    *(f"AZURE_STORAGE_{name}" for name in ("TOKEN", "CLIENT_ID", "CLIENT_SECRET", "USE_EMULATOR")),
    "AZURE_CLIENT_SECRET",
    "AZURE_CREDENTIAL_TYPE",
    "AZURE_FABRIC_TOKEN_SERVICE_URL",
    "AZURE_FEDERATED_TOKEN_FILE",
    "AZURE_IDENTITY_ENDPOINT",
    "AZURE_MSI_ENDPOINT",
    "AZURE_MSI_RESOURCE_ID",
    "AZURE_OBJECT_ID",
    "AZURE_SKIP_SIGNATURE",
    "AZURE_STORAGE_SAS_TOKEN",
    "AZURE_USE_AZURE_CLI",
)
_SCOPE = "https://storage.azure.com/.default"
_RENEW_BEFORE_S = 300


def find_access() -> Access:
    if any_set(*_FOR_OBSTORE):
        named = any_set("AZURE_STORAGE_ACCOUNT_NAME")
        account = None if named else _settings_of_cli().get("account_name")
        return Access({"account_name": account} if account else {})
    config = _settings_of_cli()
    named_account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    if named_account and config.get("account_name", named_account) != named_account:
        config = {}  # Those settings are another account's.
    if not (named_account or "account_name" in config):
        raise LookupError("set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING")
    options = {"allow_http": True} if config.get("endpoint", "").startswith("http://") else {}
    has_key = "account_key" in config or "sas_key" in config
    return Access(config, options, None if has_key else _credentials())


def _settings_of_cli() -> dict[str, str]:
    """What ``az storage`` takes from variables and from its file, under obstore's names."""
    file = configparser.ConfigParser(interpolation=None)
    file.read(f"{os.environ.get('AZURE_CONFIG_DIR') or os.path.expanduser('~/.azure')}/config")

    def setting(name: str) -> str | None:
        in_file = file.get("storage", name, fallback=None)
        return os.environ.get(f"AZURE_STORAGE_{name.upper()}") or in_file

    found = {
        "account_name": setting("account"),
        "account_key": setting("key"),
        "sas_key": setting("sas_token"),
    }
    if text := setting("connection_string"):
        pairs = (part.partition("=") for part in text.split(";"))
        parts = {name.strip().lower(): value for name, _, value in pairs}
        endpoint, account = parts.get("blobendpoint"), parts.get("accountname")
        if endpoint is None and "endpointsuffix" in parts:
            endpoint = f"https://{account}.blob.{parts['endpointsuffix']}"
        found = {
            "account_name": account or (endpoint or "").partition("://")[2].partition(".")[0],
            "account_key": parts.get("accountkey"),
            "sas_key": parts.get("sharedaccesssignature"),
            "endpoint": endpoint,
        }
    return {name: value for name, value in found.items() if value}


def _credentials() -> Credentials:
    from azure.identity import DefaultAzureCredential  # It is slow to load, and keys do without.

    source = DefaultAzureCredential()
    token = source.get_token(_SCOPE)

    def fetch() -> dict[str, Any]:
        nonlocal token
        if token.expires_on - time.time() < _RENEW_BEFORE_S:
            token = source.get_token(_SCOPE)
        return {"token": token.token}

    return Credentials(fetch)
