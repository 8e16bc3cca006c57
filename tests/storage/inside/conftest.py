"""These use cloud clients, so ``../test_buckets.py`` runs them in a network of only loopback."""

import os
from unittest import mock

import pytest

from outlast.storage.cloud import clients


@pytest.fixture(autouse=True)
def _fresh_process(tmp_path):
    assert os.environ.get("ONLY_LOOPBACK")
    clients._buckets.clear()
    with mock.patch.dict(os.environ, HOME=str(tmp_path)):
        yield
