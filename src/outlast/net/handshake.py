"""How an agent and a coordinator prove the token to each other without sending it."""

import contextlib
import hmac
import os
import secrets
import stat

import msgspec

from outlast import __version__
from outlast.errors import UsageError, describe
from outlast.net.links import SocketLink
from outlast.protocol.values import Message, Settings
from outlast.storage import drafts

TOKEN_VARIABLE = "OUTLAST_TOKEN"


class Challenge(Message):
    nonce: bytes


class Hello(Message):
    nonce: bytes
    proof: bytes
    node: str
    release: str
    settings: msgspec.Raw  # Read only once the release is known to be ours.


class Welcome(Message):
    run_dir: str
    run_id: str
    term: int
    leader: str
    proof: bytes = b""


class Refusal(Message):
    reason: str


AGENT_MESSAGES = Hello
COORDINATOR_MESSAGES = Challenge | Welcome | Refusal

_MISMATCH = (
    "this node's token is not the coordinator's. Set OUTLAST_TOKEN to the same secret on every"
    " node, or share the home folder that holds .outlast/token."
)
_FLAGS = {
    "validation": "--validate",
    "min_nodes": "--nnodes",
    "max_nodes": "--nnodes",
    "passes_checkpoint": "the use of ${checkpoint}",
    "last_call_s": "--rdzv-conf last_call_timeout",
}


def find_token() -> bytes:
    """``OUTLAST_TOKEN``, or else a file in the home folder, which is made if it is absent."""
    if token := os.environ.get(TOKEN_VARIABLE):
        return os.fsencode(token)
    path = os.path.expanduser("~/.outlast/token")
    try:
        if not os.path.exists(path):
            _make_token(path)
        with open(path, "rb") as file:
            if stat.S_IMODE(os.fstat(file.fileno()).st_mode) & 0o077:
                raise UsageError(f"others may read {path}: chmod 600 it, or set {TOKEN_VARIABLE}")
            stored = file.read(4096).strip()
    except OSError as error:
        raise UsageError(f"no token: {describe(error)}. Set {TOKEN_VARIABLE}.") from None
    if not stored:
        raise UsageError(f"{path} is empty: remove it, or set {TOKEN_VARIABLE}")
    return stored


def _make_token(path: str) -> None:
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    draft = f"{os.path.dirname(path)}/{drafts.draft_name()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secrets.token_hex(32) + "\n")
        drafts.publish(draft, path)  # Nodes that share the home folder race for it.
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def proof_of(token: bytes, role: bytes, challenge: bytes, answer: bytes) -> bytes:
    return hmac.digest(token, b"outlast " + role + challenge + answer, "sha256")


async def introduce(link: SocketLink, token: bytes, node: str, settings: Settings) -> Welcome:
    """The agent's side. Raises ``UsageError`` when trying again would not help."""
    challenge = await link.receive_handshake()
    if not isinstance(challenge, Challenge):
        raise ConnectionError("it did not greet us as a coordinator does")
    nonce = secrets.token_bytes(32)
    proof = proof_of(token, b"agent", challenge.nonce, nonce)
    link.send(Hello(nonce, proof, node, __version__, msgspec.Raw(msgspec.msgpack.encode(settings))))
    answer = await link.receive_handshake()
    if isinstance(answer, Refusal):
        raise UsageError(f"the coordinator refused this node: {answer.reason}")
    expected = proof_of(token, b"coordinator", challenge.nonce, nonce)
    if not isinstance(answer, Welcome) or not hmac.compare_digest(answer.proof, expected):
        raise UsageError(_MISMATCH)
    return answer


async def accept(
    link: SocketLink, token: bytes, settings: Settings, welcome: Welcome
) -> str | None:
    """The coordinator's side. Returns the node's id if it is admitted."""
    nonce = secrets.token_bytes(32)
    link.send(Challenge(nonce))
    hello: Hello = await link.receive_handshake()
    if not hmac.compare_digest(hello.proof, proof_of(token, b"agent", nonce, hello.nonce)):
        reason: str | None = _MISMATCH
    elif hello.release != __version__:
        reason = f"it runs Outlast {hello.release}, and the job runs {__version__}"
    else:
        reason = _disagreement(msgspec.msgpack.decode(hello.settings, type=Settings), settings)
    if reason is not None:
        link.send(Refusal(reason))
        return None
    proof = proof_of(token, b"coordinator", nonce, hello.nonce)
    link.send(msgspec.structs.replace(welcome, proof=proof))
    return hello.node


def _disagreement(theirs: Settings, ours: Settings) -> str | None:
    differences = {}
    for name in Settings.__struct_fields__:
        if getattr(theirs, name) != getattr(ours, name):
            flag = _FLAGS.get(name, "--" + name.removesuffix("_s").replace("_", "-"))
            differences[flag] = f"{_show(theirs, name)} here and {_show(ours, name)} in the job"
    return "; ".join(f"{flag} is {text}" for flag, text in differences.items()) or None


def _show(settings: Settings, name: str) -> str:
    if name in ("min_nodes", "max_nodes"):
        return f"{settings.min_nodes}:{settings.max_nodes}"
    value = getattr(settings, name)
    return "unset" if value is None else msgspec.json.encode(value).decode()
