"""Finds the credentials, region and endpoint for S3 where the AWS CLI does."""

import os
from pathlib import Path
from typing import Any

import botocore
import botocore.config
import botocore.configprovider
import botocore.exceptions
import botocore.session

from outlast.storage.cloud.access import Access, Credentials, any_set
from outlast.storage.cloud.failures import Refused

# With any of these, obstore finds the credentials. botocore knows only the first.
_FOR_OBSTORE = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SKIP_SIGNATURE",
    "AWS_METADATA_ENDPOINT",
    "AWS_STS_ENDPOINT",
)
_METADATA_ATTEMPTS = 3  # The instance metadata is throttled, and all workers ask it at once.


def find_access(bucket: str, refusal: Refused | None, former: Access | None) -> Access:
    """After a ``refusal`` of the ``former`` access, it also finds out the bucket's region."""
    session = botocore.session.Session()
    try:
        profile = session.get_scoped_config()
    except botocore.exceptions.ProfileNotFound:
        if any_set(*_FOR_OBSTORE):  # A container may get AWS_PROFILE and keys, and no ~/.aws.
            return Access({"region": refusal.region} if refusal and refusal.region else {})
        raise
    config: dict[str, Any] = {}
    options: dict[str, Any] = {}
    endpoints = botocore.configprovider.ConfiguredEndpointProvider
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT")
    if endpoint := endpoint or endpoints(session.full_config, profile, "s3").provide():
        config["endpoint"], options["allow_http"] = endpoint, endpoint.startswith("http://")
    if bundle := session.get_config_variable("ca_bundle"):
        options["root_certificate"] = Path(bundle).read_bytes()
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    # botocore does not read AWS_REGION, and without a region it assumes no role.
    session.set_config_variable("region", region or "us-east-1")
    if refusal is not None:
        region = former.config.get("region") if former else region
        region = refusal.region or _ask_for_region(session, bucket, region, endpoint) or region
    if region:
        config["region"] = region
    return Access(config, options, None if any_set(*_FOR_OBSTORE) else _credentials(session))


def _credentials(session: Any) -> Credentials:
    if session.get_config_variable("metadata_service_num_attempts") == 1:
        session.set_config_variable("metadata_service_num_attempts", _METADATA_ATTEMPTS)
    if (found := session.get_credentials()) is None:
        raise LookupError(
            "there are none in the variables, in ~/.aws, or from a container or an instance"
        )

    def fetch() -> dict[str, Any]:
        keys = found.get_frozen_credentials()
        pair = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key}
        return pair | {"token": keys.token}

    return Credentials(fetch)


def _ask_for_region(
    session: Any, bucket: str, region: str | None, endpoint: str | None
) -> str | None:
    """S3 tells it to anyone, in a header that obstore does not pass on."""
    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED,
        connect_timeout=5,
        read_timeout=5,
        retries={"total_max_attempts": 3},
    )
    client = session.create_client("s3", region, endpoint_url=endpoint, config=config)
    try:
        answer = client.head_bucket(Bucket=bucket)
    except botocore.exceptions.ClientError as error:
        answer = error.response
    except botocore.exceptions.BotoCoreError:
        return None
    finally:
        client.close()
    headers: dict[str, str] = answer["ResponseMetadata"]["HTTPHeaders"]
    return headers.get("x-amz-bucket-region")
