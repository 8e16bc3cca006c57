"""What obstore's errors mean. It tells the status and the cause only in their text."""

import contextlib
import errno
import re
from collections.abc import Iterator

import obstore.exceptions

from outlast.storage.base import Unavailable

_STATUS = re.compile(r"non-2xx status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_MESSAGE = re.compile(r"<Message>([^<\n]+)")
_REGION = re.compile(r"<Region>([\w-]+)</Region>")
_CAUSE = re.compile(r'(?:message|error): "([^"]+)"')
_REQUEST = re.compile(r"Error performing [A-Z]+ (\w+://[^/\s]+)")
_PASSING_STATUSES = (408, 409, 429)
# An upload is unknown once it is complete, so a request whose answer was lost gets that too.
_PASSING_CODES = "RequestTimeout", "IncompleteBody", "NoSuchUpload", "InternalError", "SlowDown"


class TimedOut(Unavailable):
    """The store stayed silent, or an upload was too slow."""


class Refused(OSError):
    """The store does not accept these credentials, or not for this region."""

    region: str | None = None  # The one that its answer names.


@contextlib.contextmanager
def translated(where: str) -> Iterator[None]:
    try:
        yield
    except (obstore.exceptions.BaseError, FileNotFoundError) as error:
        raise meaning(str(error), where, absent=isinstance(error, FileNotFoundError)) from None


def meaning(text: str, where: str, *, absent: bool = False) -> OSError | EOFError:
    """The error to raise for one of obstore's."""
    summary, _, details = text.partition("\n\nDebug source:")
    status, code = int(_find(_STATUS, summary) or 0), _find(_CODE, summary)
    said = ": ".join(filter(None, (code, _find(_MESSAGE, summary))))
    answer = f"The store answers {status or 'with an error'}{f' ({said})' if said else ''}"
    if code in _PASSING_CODES or status in _PASSING_STATUSES or (status >= 500 and status != 501):
        return Unavailable(errno.EIO, answer, where)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return FileNotFoundError(errno.ENOENT, "No such bucket", where)
    if absent:
        return FileNotFoundError(errno.ENOENT, "No such object", where)
    if status == 416 or "StartTooLarge" in details:
        return EOFError(where)
    if status in (400, 401, 403) or "BareRedirect" in details:
        refusal = Refused(errno.EACCES, answer if status else "It is in another region", where)
        refusal.region = _find(_REGION, summary)
        return refusal
    if status:
        return OSError(errno.EIO, answer, where)
    host = _find(_REQUEST, summary) or "the store"
    if "kind: Timeout" in details:
        return TimedOut(errno.ETIMEDOUT, f"No answer from {host} in time", where)
    if "BadScheme" in details:
        why = f"{host} is not HTTPS. To allow that, set AWS_, GOOGLE_ or AZURE_ALLOW_HTTP=true"
        return OSError(errno.EINVAL, why, where)
    if tls := re.search(r"Invalid(?:Certificate|Message)\(\s*(\w+)", details):
        return OSError(errno.EPROTO, f"TLS with {host} fails: {tls[1]}", where)
    if "HttpError" in details and "kind: Builder" not in details:
        cause = _find(_CAUSE, details) or "the connection was lost"
        return Unavailable(errno.EIO, f"No answer from {host}: {cause}", where)
    return OSError(errno.EIO, summary.partition("\n")[0], where)


def _find(pattern: re.Pattern[str], text: str) -> str | None:
    match = pattern.search(text)
    return match[1] if match else None
