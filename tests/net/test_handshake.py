"""Only a node with the token, the release and the job's settings is admitted."""

import asyncio
import contextlib
import errno
import os
import stat
import struct
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from outlast.coordinator import acceptor
from outlast.errors import UsageError
from outlast.net import handshake
from outlast.net.endpoints import Listener
from outlast.net.links import SocketLink
from outlast.protocol.framing import frame
from outlast.protocol.values import Settings
from support.runs import PATIENCE_S

TOKEN = b"a token for tests"
SETTINGS = Settings(node_timeout_s=3600)
WELCOME = handshake.Welcome("/run", "id", 1, "leader")


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE_S))


@contextlib.asynccontextmanager
async def coordinator():
    """Yields its port, and the links that it has admitted by node."""
    listener, admitted = Listener("127.0.0.1", 0), {}
    serving = acceptor.Acceptor(listener, TOKEN, SETTINGS, WELCOME, admitted.__setitem__)
    serving.yield_port(None)
    try:
        yield listener.port, admitted
    finally:
        serving.close()
        for link in admitted.values():
            link.abort()
            await link.gone.wait()
        await asyncio.sleep(0)  # Lets the other aborted links close their sockets.


async def join(port, token=TOKEN, settings=SETTINGS):
    _, link = await asyncio.get_running_loop().create_connection(
        lambda: SocketLink(handshake.COORDINATOR_MESSAGES), "127.0.0.1", port
    )
    try:
        return await handshake.introduce(link, token, "node", settings)
    finally:
        link.abort()
        await link.gone.wait()


async def assert_refused(reason, **differences):
    async with coordinator() as (port, admitted):
        with pytest.raises(UsageError, match=reason):
            await join(port, **differences)
        assert not admitted


def test_another_token_is_refused():
    run(assert_refused("OUTLAST_TOKEN", token=b"another"))


def test_other_settings_are_refused_by_their_flag():
    other = msgspec.structs.replace(SETTINGS, rdzv_id="other")
    run(assert_refused('--rdzv-id is "other" here', settings=other))


def test_another_release_is_refused(monkeypatch):
    hello = handshake.Hello
    monkeypatch.setattr(
        handshake, "Hello", lambda *fields: msgspec.structs.replace(hello(*fields), release="0.0.1")
    )
    run(assert_refused(r"it runs Outlast 0\.0\.1"))


def test_the_token_is_never_sent():
    heard = []

    async def impostor(reader, writer):
        writer.write(frame(handshake.Challenge(bytes(32))))
        heard.append(await reader.read(2**16))
        writer.write(frame(msgspec.structs.replace(WELCOME, proof=bytes(32))))
        writer.close()

    async def main():
        async with await asyncio.start_server(impostor, "127.0.0.1", 0) as server:
            with pytest.raises(UsageError, match="OUTLAST_TOKEN"):
                await join(server.sockets[0].getsockname()[1])

    run(main())
    assert b"Hello" in heard[0]
    assert TOKEN not in heard[0]


def test_garbage_oversized_and_stalled_connections_are_dropped_and_disturb_nobody(monkeypatch):
    async def connect(port, payload):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        assert await reader.read(1)  # The handshake has begun, and so has its timeout.
        writer.write(payload)
        return reader, writer

    async def wait_until_dropped(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.read()

    async def main():
        async with coordinator() as (port, admitted):
            monkeypatch.setattr(acceptor, "HANDSHAKE_TIMEOUT_S", 0.5)
            stalled = [await connect(port, payload) for payload in (b"\x40\0", b"")]
            monkeypatch.setattr(acceptor, "HANDSHAKE_TIMEOUT_S", 3600)
            garbage = b"GET / HTTP/1.1\r\n\r\n", struct.pack("<I", 2**31), b"\x05\0\0\0hello"
            strangers = [await connect(port, payload) for payload in garbage]
            assert (await join(port)).run_dir == "/run"
            for connection in stalled + strangers:
                await wait_until_dropped(*connection)
            assert list(admitted) == ["node"]

    run(main())


def test_nodes_that_share_a_home_folder_need_no_token_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OUTLAST_TOKEN", raising=False)
    assert handshake.find_token() == handshake.find_token() != b""
    token = tmp_path / ".outlast/token"
    assert stat.S_IMODE(token.stat().st_mode) == 0o600
    token.chmod(0o644)
    with pytest.raises(UsageError, match="others may read"):
        handshake.find_token()


def test_a_home_folder_needs_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "no hard links")

    monkeypatch.delenv("OUTLAST_TOKEN", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(os, "link", refuse)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: handshake.find_token(), range(8)))) == 1
    assert os.listdir(tmp_path / ".outlast") == ["token"]
