"""Where credentials, regions and endpoints come from. Every service is a stand-in on loopback."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from outlast.storage.cloud import access, clients
from outlast.storage.factory import open_storage
from support.environments.proxy import Proxy, answer

OBJECT = answer(200, headers={"ETag": "a", "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"})


def says(document, **headers):
    text = document if isinstance(document, str) else json.dumps(document)
    return answer(200, headers={"Content-Type": "application/json"} | headers, body=text)


def write(path, text, mode=0o600):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


@pytest.fixture
def store():
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        del os.environ[name]
    with Proxy(None) as store:
        store.rule = lambda _: OBJECT
        os.environ["AWS_ENDPOINT_URL_S3"] = os.environ["GOOGLE_BASE_URL"] = store.url
        os.environ["GOOGLE_ALLOW_HTTP"] = "true"
        yield store


@pytest.fixture
def service():
    with Proxy(None) as service:
        yield service


def authorization(store, url):
    open_storage(url).read("file")
    return store.requests[-1].headers["Authorization"]


def key_and_region(text):
    found = re.search(r"Credential=(\w+)/\d+/([\w-]+)/s3", text or "")
    return found.groups() if found else (None, None)


def signer(store):
    return key_and_region(authorization(store, "s3://runs/one"))


def keys(name):
    return f"aws_access_key_id = {name}\naws_secret_access_key = dummy\n"


def test_aws_files_and_profiles(store, tmp_path):
    write(tmp_path / ".aws/credentials", f"[default]\n{keys('FIRST')}[lab]\n{keys('SECOND')}")
    config = f"[default]\nregion = eu-west-1\nendpoint_url = {store.url}\n"
    write(tmp_path / ".aws/config", f"{config}[profile lab]\nendpoint_url = {store.url}/lab\n")
    del os.environ["AWS_ENDPOINT_URL_S3"]
    assert signer(store) == ("FIRST", "eu-west-1")
    os.environ["AWS_PROFILE"] = "lab"
    assert signer(store) == ("SECOND", "us-east-1")
    assert store.requests[-1].path == "/lab/runs/one/file"
    os.environ.update(AWS_ACCESS_KEY_ID="THIRD", AWS_SECRET_ACCESS_KEY="dummy", AWS_REGION="r-1")
    assert signer(store) == ("THIRD", "r-1")


def test_the_variables_of_obstore_still_count(store, service):
    os.environ.update(AWS_ACCESS_KEY_ID="KEY", AWS_SECRET_ACCESS_KEY="dummy", AWS_PROFILE="absent")
    with pytest.raises(OSError, match="is not HTTPS"):
        signer(store)
    service.rule = store.rule
    os.environ.update(AWS_ALLOW_HTTP="true", AWS_PROXY_URL=service.url, AWS_USER_AGENT="ours")
    assert signer(service)[0] == "KEY"
    assert service.requests[0].path.startswith(store.url)
    assert service.requests[0].headers["User-Agent"] == "ours"
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
        del os.environ[name]
    os.environ["AWS_SKIP_SIGNATURE"] = "true"
    assert signer(service) == (None, None)


def test_a_role_is_assumed_once_in_a_process(store, service, tmp_path):
    ends = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    fields = {"AccessKeyId": "ROLE", "SecretAccessKey": "a", "SessionToken": "b"}
    text = "".join(f"<{k}>{v}</{k}>" for k, v in (fields | {"Expiration": ends}).items())
    for tag in ("Credentials", "AssumeRoleResult", "AssumeRoleResponse"):
        text = f"<{tag}>{text}</{tag}>"
    service.rule = lambda _: says(text)
    role = "role_arn = arn:aws:iam::123456789012:role/trainer\nsource_profile = me\n"
    write(tmp_path / ".aws/config", f"[default]\n{role}[profile me]\n{keys('ME')}")
    os.environ["AWS_ENDPOINT_URL_STS"] = service.url
    with ThreadPoolExecutor(4) as pool:
        assert {key for key, _ in pool.map(signer, [store] * 4)} == {"ROLE"}
    assert store.requests[-1].headers["x-amz-security-token"] == "b"
    assert len(service.requests) == 1


def test_keys_that_run_out_are_renewed(store, tmp_path, monkeypatch):
    def issue(name):
        ends = (datetime.now(UTC) + timedelta(minutes=9)).isoformat()
        fields = {"Version": 1, "AccessKeyId": name, "SecretAccessKey": "a", "Expiration": ends}
        write(tmp_path / "keys.json", json.dumps(fields))

    write(tmp_path / ".aws/config", f"[default]\ncredential_process = cat {tmp_path}/keys.json\n")
    monkeypatch.setattr(access, "_KEEP_S", 0)
    for name in ("OLD", "NEW"):
        issue(name)
        assert signer(store)[0] == name
    (tmp_path / "keys.json").unlink()
    assert signer(store)[0] == "NEW"  # They still have minutes left.


def test_keys_that_another_program_replaces_are_read_again(store, tmp_path):
    storage = open_storage("s3://runs/one")
    for name in ("OLD", "NEW"):
        write(tmp_path / ".aws/credentials", f"[default]\n{keys(name)}")
        store.rule = lambda request, name=name: (
            OBJECT
            if key_and_region(request.headers["Authorization"])[0] == name
            else answer(400, "ExpiredToken")
        )
        storage.read("file")
    assert "OLD" in store.requests[1].headers["Authorization"]


def test_a_refusal_is_an_outage_while_new_keys_cannot_be_had(store, tmp_path):
    file = write(tmp_path / ".aws/credentials", f"[default]\n{keys('OLD')}")
    signer(store)
    file.unlink()

    def rule(request):
        if key_and_region(request.headers["Authorization"])[0] == "NEW":
            return OBJECT
        if len(store.requests) > 6:
            write(file, f"[default]\n{keys('NEW')}")
        return answer(400, "ExpiredToken")

    store.rule = rule
    assert signer(store)[0] == "NEW"


def test_the_role_of_an_instance_is_found_though_its_metadata_is_throttled(store, service):
    ends = (datetime.now(UTC) + timedelta(hours=6)).strftime("%Y-%m-%dT%H:%M:%SZ")
    role = {"AccessKeyId": "NODE", "SecretAccessKey": "a", "Token": "b", "Expiration": ends}

    def rule(request):
        if request.path.endswith("/trainer"):
            return says(role) if request.path == service.requests[-1].path else answer(503)
        return says("trainer")

    service.rule = rule
    os.environ["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = service.url
    os.environ["AWS_EC2_METADATA_DISABLED"] = "false"
    assert signer(store)[0] == "NODE"


@pytest.mark.parametrize(
    ("url", "variables", "why"),
    [
        ("s3://runs", {}, "there are none in the variables, in ~/.aws"),
        ("s3://runs", {"AWS_PROFILE": "lab"}, r"profile \(lab\) could not be found"),
        ("gs://runs", {}, "default credentials were not found"),
        ("az://runs", {}, "set AZURE_STORAGE_ACCOUNT or"),
    ],
)
def test_missing_credentials_are_named_at_once(store, url, variables, why):
    os.environ.update(variables)
    storage = open_storage(url)
    with pytest.raises(OSError, match=f"No credentials: .*{why}"):
        storage.names("")
    assert not store.requests


@pytest.mark.parametrize("status", [301, 400])
@pytest.mark.parametrize("in_body", [False, True])
def test_a_bucket_in_another_region_is_found(store, status, in_body):
    def rule(request):
        if key_and_region(request.headers["Authorization"])[1] == "eu-north-1":
            return OBJECT
        body = "<Error><Region>eu-north-1</Region></Error>" * in_body
        return answer(status, headers={"x-amz-bucket-region": "eu-north-1"}, body=body)

    store.rule = rule
    os.environ.update(AWS_ACCESS_KEY_ID="KEY", AWS_SECRET_ACCESS_KEY="a", AWS_REGION="us-west-2")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(open_storage("s3://runs/one").read, "abcdefgh"))
    store.requests.clear()
    assert signer(store) == ("KEY", "eu-north-1")
    assert len(store.requests) == 1


def test_google_s_workload_identity_federation(store, service, tmp_path):
    service.rule = lambda _: says({"access_token": "federated", "expires_in": 3600})
    account = {
        "type": "external_account",
        "audience": "tests",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{service.url}/token",
        "credential_source": {"file": str(write(tmp_path / "token", "dummy"))},
    }
    path = tmp_path / ".config/gcloud/application_default_credentials.json"
    write(path, json.dumps(account | {"quota_project_id": "tests"}))
    os.environ["GOOGLE_CLOUD_PROJECT"] = "tests"
    assert authorization(store, "gs://runs/one") == "Bearer federated"
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(path.rename(tmp_path / "account.json"))
    assert authorization(store, "gs://runs/one") == "Bearer federated"
    os.environ["GOOGLE_BEARER_TOKEN"] = "given"
    del os.environ["GOOGLE_APPLICATION_CREDENTIALS"]
    assert authorization(store, "gs://runs/one") == "Bearer given"


def test_google_s_metadata_server(store, service):
    """The library reads these variables when it is imported, so it takes a new process."""
    fields = {"access_token": "node", "expires_in": 3600, "email": "node", "scopes": []}
    service.rule = lambda _: says(fields, **{"Metadata-Flavor": "Google"})
    names = "GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"
    variables = dict.fromkeys(names, service.url.removeprefix("http://")) | {"NO_GCE_CHECK": ""}
    code = "from outlast.storage.factory import *; open_storage('gs://runs/one').read('file')"
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True)
    assert store.requests[-1].headers["Authorization"] == "Bearer node"


def test_azure_s_keys_as_its_cli_and_as_obstore_take_them(store, tmp_path):
    def used():
        clients._buckets.clear()
        text = authorization(store, "az://runs/one")
        return text.partition(":")[0] if text else store.requests[-1].path.partition("?")[2]

    os.environ.update(AZURE_STORAGE_ENDPOINT=store.url, AZURE_ALLOW_HTTP="true")
    write(tmp_path / ".azure/config", "[storage]\naccount = filed\nkey = ZHVtbXk=\n")
    assert used() == "SharedKey filed"
    os.environ.update(AZURE_STORAGE_ACCOUNT="cli", AZURE_STORAGE_KEY="ZHVtbXk=")
    assert used() == "SharedKey cli"
    text = f"BlobEndpoint={store.url};SharedAccessSignature=sv=1&sig=a%3D"
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = text
    assert used() == "sv=1&sig=a%3D"
    os.environ.update(AZURE_STORAGE_ACCOUNT_NAME="own", AZURE_STORAGE_ACCOUNT_KEY="ZHVtbXk=")
    assert used() == "SharedKey own"


def test_azure_s_login(store, tmp_path):
    token = json.dumps({"accessToken": "logged-in", "expires_on": int(time.time()) + 3600})
    program = write(tmp_path / "bin/az", f"#!/bin/sh\necho '{token}'\n", 0o700)
    os.environ["PATH"] = f"{program.parent}:{os.environ['PATH']}"
    os.environ.update(AZURE_STORAGE_ENDPOINT=store.url, AZURE_ALLOW_HTTP="true")
    os.environ["AZURE_STORAGE_ACCOUNT"] = "account"
    assert authorization(store, "az://runs/one") == "Bearer logged-in"
