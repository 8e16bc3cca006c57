import gc

import pytest
import torch

from outlast.worker.comm import process_groups


@pytest.fixture(autouse=True)
def _training_in_this_process(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, OpenMP's spinning makes tiny models crawl.
    gc.freeze()  # The search for missing fields then scans only this test's objects.
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)
    process_groups.end_kept_groups()
