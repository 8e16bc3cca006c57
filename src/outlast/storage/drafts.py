"""Gives a file that is complete its real name, unless that is taken. Until then it is a draft."""

import contextlib
import errno
import hashlib
import os
import shutil

DRAFT = ".draft-"
# With the last, gcsfuse refuses to rename a folder.
_UNSUPPORTED = errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK, errno.EXDEV, errno.EMFILE
_GONE = errno.ENOENT, errno.ESTALE


def draft_name() -> str:
    return f"{DRAFT}{os.urandom(8).hex()}"


def publish(draft: str, target: str) -> bool:
    """Of racing callers, one gets True. The draft lies beside the target, and may remain."""
    try:
        os.link(draft, target)
    except FileExistsError:
        # NFS repeats a request whose answer was lost, and then reports our own link.
        with open(draft, "rb") as file:
            return os.fstat(file.fileno()).st_nlink > 1
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return _publish_by_renaming(draft, target)
    return True


def _publish_by_renaming(draft: str, target: str) -> bool:
    """For a file system without hard links.

    A folder cannot be renamed onto one that has a file in it. So each caller puts its draft into a
    folder, and renames that to the target's claim. While a draft lies in the claim, no other can
    get there, and only from there is one moved to the target. Whoever finds a draft in the claim
    completes that caller's work, so one that has died holds nobody up.
    """
    folder, name = os.path.split(target)
    claim = f"{folder}/{DRAFT}{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
    ours, carrier = os.path.basename(draft), f"{folder}/{draft_name()}"

    def is_taken() -> bool:
        os.close(os.open(folder, os.O_RDONLY))  # So that no cache answers the lookup.
        try:
            os.lstat(target)
        except FileNotFoundError:
            return False
        return True

    def settle() -> None:
        try:
            # The listing comes first. If the rename then finds that draft, it has lain there all
            # along, so the target is still absent.
            for held in os.listdir(claim):
                if not is_taken():
                    os.rename(f"{claim}/{held}", target)
        except OSError as error:
            if error.errno not in _GONE:
                raise

    def free_claim() -> None:
        with contextlib.suppress(OSError):
            os.rmdir(claim)

    os.mkdir(carrier)
    try:
        os.rename(draft, f"{carrier}/{ours}")
        while not _claims(carrier, claim):
            settle()
            if is_taken():
                return False
            free_claim()
        settle()
        try:
            os.unlink(f"{claim}/{ours}")
        except OSError as error:
            if error.errno not in _GONE:
                raise
            return True  # It has been moved to the target, by us or by a rival.
        return False
    finally:
        shutil.rmtree(carrier, ignore_errors=True)
        free_claim()


def _claims(carrier: str, claim: str) -> bool:
    try:
        os.rename(carrier, claim)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        if error.errno not in _UNSUPPORTED:
            raise
        why = (
            "This file system has no hard links and cannot rename a folder, so nothing can be"
            " committed there. If it is a mounted bucket, give the bucket's URL"
        )
        raise OSError(errno.ENOTSUP, why, os.path.dirname(claim)) from None
    return True
