"""Uploads a reporting worker's checkpoints into the run's folder."""

import errno
import os

from outlast.checkpoints import folders
from outlast.checkpoints.layout import CHECKPOINTS, OWN_NAMES, may_hold_checkpoint
from outlast.checkpoints.manifest import MANIFEST, CheckpointReader
from outlast.errors import CheckpointError, UsageError
from outlast.protocol.values import FileSum
from outlast.storage.base import is_url, lies_in
from outlast.storage.factory import open_storage
from outlast.train.checkpoint import Checkpoint, resolved
from outlast.train.configs import require_folder_name
from outlast.worker.heartbeat import heartbeat


class RunFolder:
    def __init__(self, location: str) -> None:
        self.storage = open_storage(location)
        self.location = self.storage.location
        # By folder, until the coordinator is told.
        self.uploaded: dict[str, dict[str, FileSum]] = {}
        self._resolved = resolved(self.location)

    def folder_of(self, checkpoint: Checkpoint) -> str | None:
        """Its path relative to the run's folder, or None if no checkpoint may be stored there."""
        parent, _, name = resolved(checkpoint.path).rpartition("/")
        for folder in (name, f"{CHECKPOINTS}/{name}"):  # checkpoints/ may be a link to elsewhere.
            at = resolved(self.storage.locate(folder.rpartition("/")[0]))
            if parent == at and may_hold_checkpoint(folder):
                return folder
        return None

    def require_folder(self, checkpoint: Checkpoint, what: str) -> str:
        if folder := self.folder_of(checkpoint):
            return folder
        raise UsageError(
            f"{what} must lie in the run's folder {self.location}, and is {checkpoint.path}. Use"
            " get_context().get_storage().build_checkpoint_path_from_name()."
        )

    def require_deletable(self, checkpoint: Checkpoint) -> None:
        path = resolved(checkpoint.path)
        if any(lies_in(resolved(self.storage.locate(name)), path) for name in ("", *OWN_NAMES)):
            raise UsageError(
                f"deleting {checkpoint.path} after its upload would delete the run's folder"
                f" {self.location}, or a part of it. Save into a folder of its own, or pass"
                " delete_local_checkpoint_after_upload=False."
            )

    def delete_local(self, checkpoint: Checkpoint, delivered: str) -> None:
        """Deletes an uploaded folder, unless it is in a checkpoint of any run.

        Of a symbolic link, only the link is deleted.
        """
        path = above = resolved(checkpoint.path)
        if any(lies_in(path, resolved(self.storage.locate(f))) for f in (CHECKPOINTS, delivered)):
            return
        while "/" in above.partition("://")[2] or (above and not is_url(path)):
            if open_storage(above).exists(MANIFEST):
                return
            above = above.rpartition("/")[0]
        link = checkpoint.path.rstrip("/")
        open_storage(link if os.path.islink(link) else path).remove("")

    def upload(self, checkpoint: Checkpoint, folder: str) -> None:
        if self.folder_of(checkpoint) == folder:
            return
        source = open_storage(checkpoint.path)
        if source.exists(MANIFEST):
            try:
                CheckpointReader(source, "")
            except CheckpointError:
                raise UsageError(
                    f"{source.locate(MANIFEST)}: that name is taken by a checkpoint's manifest"
                ) from None
            # Verify first, or damaged bytes would get valid checksums.
            if self.folder_of(checkpoint):
                folders.check(source, "", tick=heartbeat)
        sizes, path = folders.listing(source, ""), resolved(checkpoint.path)
        if not (bool(sizes) if is_url(path) else os.path.isdir(path)):
            raise FileNotFoundError(
                errno.ENOENT, "The checkpoint to upload is gone", checkpoint.path
            )
        if lies_in(self._resolved, path):  # The run must not be copied into itself.
            ours = [f"{self._resolved}/{name}" for name in OWN_NAMES]
            sizes = {
                name: size
                for name, size in sizes.items()
                if not any(lies_in(f"{path}/{name}", own) for own in ours)
            }
        if not is_url(self.location):
            os.makedirs(self.storage.locate(folder), exist_ok=True)
        self.uploaded[folder] = folders.upload(source, sizes, self.storage, folder, heartbeat)


class StorageContext:
    """What ``get_context().get_storage()`` returns."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self.experiment_fs_path = run.location
        self.storage_fs_path, _, self.experiment_dir_name = run.location.rpartition("/")

    def build_checkpoint_path_from_name(self, checkpoint_name: str) -> str:
        return self._run.storage.locate(_folder(checkpoint_name))

    def persist_current_checkpoint(
        self, checkpoint: Checkpoint, checkpoint_dir_name: str
    ) -> Checkpoint:
        """Merges a checkpoint's files into that folder of the run. Only ``report`` commits them."""
        folder = _folder(checkpoint_dir_name)
        self._run.upload(checkpoint, folder)
        return Checkpoint(self._run.storage.locate(folder))


def _folder(name: str) -> str:
    require_folder_name("a checkpoint's name", name)
    return f"{CHECKPOINTS}/{name}"
