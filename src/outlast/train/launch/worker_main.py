"""A trainer's worker process. Its arguments are ``WORK EVENTS VALUE``."""

import contextlib
import os
import pickle
import sys

import cloudpickle

from outlast.errors import UsageError
from outlast.train import functions
from outlast.train.launch import payloads, train_fn
from outlast.worker import heartbeat


def main(work_path: str, events: str, value_path: str) -> None:
    session = functions.worker_session()
    assert session is not None
    rank, restarts = session.context.get_world_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]

    def on_failure(error: BaseException) -> None:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        pickled = pickled if len(pickled) <= payloads.MAX_EXCEPTION_BYTES else b""
        raised, size = heartbeat.describe(error), session.context.get_world_size()
        payloads.post(events, payloads.WorkerException(rank, int(restarts), raised, pickled, size))

    session.on_failure = on_failure
    if session.context.get_local_rank() == 0:
        payloads.post(events, payloads.WorkersStarted(int(restarts)))
    del sys.argv[1:]  # A function that parses its command line finds it empty.
    try:
        work = train_fn.open_work(work_path)
        function, config, torch_config = pickle.loads(work.training)
        with train_fn.process_group(torch_config, work.gpus_per_worker, session.context):
            value = train_fn.call(function, config)
            session.flush()  # An upload may need the group.
        if rank == 0:
            with open(value_path, "wb") as file:
                file.write(_pickled(value))
    except BaseException as error:
        if not isinstance(error, SystemExit):
            on_failure(error)
        raise


def _pickled(value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise UsageError(f"the training function's return value cannot be sent: {error}") from error


if __name__ == "__main__":
    main(*sys.argv[1:])
