"""``--container`` and ``--state-file``. A script stands in for the engine's ``inspect``."""

import json
import os
import sys
from datetime import UTC, datetime

import psutil
import pytest

import outlast
from outlast.stopping import foreign, state_file
from support.needs import need_namespaces
from support.runs import free_port, wait_until
from support.saves import SAVER, launcher, plant, start_stop

ENGINE = """#!/bin/sh
echo "$@" >> "$0.calls"
for name; do :; done
cat "$0.$name" 2>/dev/null || { echo "Error: No such container: $name" >&2; exit 1; }
"""
ID = "5f1c" * 16


class Engine:
    def __init__(self, lab, name):
        self.path = lab.script(ENGINE, f"bin/{name}")
        self.path.chmod(0o755)

    def knows(self, name, pid, mounts=(), started_at=None, **state):
        started_at = started_at or (psutil.Process(pid).create_time() if pid else 1)
        time = datetime.fromtimestamp(started_at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f123Z")
        record = {
            "Id": ID,
            "Name": f"/{name}",
            "State": {"Pid": pid, "Running": pid > 0, "StartedAt": time} | state,
            "Config": {"WorkingDir": "/workspace"},
            "Mounts": [{"Source": str(host), "Destination": str(inner)} for inner, host in mounts],
        }
        for key in (name, ID[:12]):
            self.path.with_suffix(f".{key}").write_text(json.dumps([record]))

    @property
    def calls(self):
        path = self.path.with_suffix(".calls")
        return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def docker(lab, monkeypatch):
    """Both engines are stood in for, so that no real one is ever asked."""
    lab.environment["PATH"] = f"{lab.folder}/bin:{os.environ['PATH']}"
    monkeypatch.setenv("PATH", lab.environment["PATH"])
    Engine(lab, "podman")
    return Engine(lab, "docker")


def contain(lab, *command):
    """Runs it as PID 1, with ``saves`` mounted at ``inner``. Returns the job and that pid."""
    need_namespaces("--pid", "--fork", "--mount-proc")
    for name in ("saves", "inner"):
        (lab.folder / name).mkdir(exist_ok=True)
    entry = ["sh", "-c", 'mount --bind saves inner && exec "$@"', "sh"]
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    job = lab.spawn(*unshare, *entry, *command, env={"SAVES": str(lab.folder / "inner")})
    return job, wait_until(psutil.Process(job.pid).children, "PID 1")[0].pid


def running(lab, docker, *habits):
    job = lab.spawn(*launcher(1, *habits))
    lab.wait_for_notes("up")
    docker.knows("trainer", job.pid, [("/", "/nowhere"), ("/workspace/out", lab.folder)])
    return job


def test_the_real_torchrun_as_pid_1_stays_alive_while_its_workers_save(lab, docker):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-port", free_port()]
    job, pid = contain(lab, *torchrun, "--nproc-per-node", 2, SAVER, "slow")
    plant(lab.folder / "saves/step-10")
    docker.knows("trainer", pid, [(lab.folder / "inner", lab.folder / "saves")])
    state = lab.script(f"container_name=trainer\ncheckpoint_dir={lab.folder}/inner\n", "state")
    stop = start_stop(lab, "--state-file", state)  # While torchrun is still importing.
    lab.wait_for_notes("signalled", 2, name="SIGTERM")
    stop.wait_for("2 of 2 workers left")
    assert state.exists()
    lab.allow("saved")
    assert "saves/step-20 (step 20) verifies" in stop.exits().output
    job.exits(0)  # torchrun exits 1 if it is signalled.
    assert len(lab.notes("saved", loader_lives=True)) == 2
    assert docker.calls == ["inspect --type container trainer"]
    assert not state.exists()


@pytest.mark.parametrize("mounts", ["known", "unknown"])
def test_outlast_run_as_pid_1_is_asked_through_its_folder(lab, docker, mounts):
    inner = lab.folder / "inner"
    flags = ["--run-dir", inner / "run", "--checkpoint-dir", inner]
    job, pid = contain(lab, sys.executable, "-m", "outlast", "run", *flags, SAVER)
    lab.wait_for_notes("up")
    docker.knows("trainer", pid, [(inner, lab.folder / "saves")] * (mounts == "known"))
    folder = lab.folder / "saves" if mounts == "known" else inner
    assert outlast.stop(container="trainer").checkpoint == str(folder / "step-20")
    job.exits(75)


def test_a_job_that_was_started_with_exec_is_found_in_its_container(lab, docker, monkeypatch):
    monkeypatch.setattr(foreign, "_LINGER_S", 0.2)  # The container itself never exits.
    box, pid = contain(lab, "sleep", 1000)
    wait_until(lambda: psutil.Process(pid).name() == "sleep", "the container")
    job = lab.spawn("nsenter", "--target", pid, "--pid", *launcher(2))
    lab.wait_for_notes("up", 2)
    docker.knows("trainer", pid)
    found = outlast.stop(container="trainer", checkpoint_dir=lab.folder / "saves")
    assert (found.exit_code, found.step, len(found.signalled)) == (0, 20, 2)
    job.exits(0)
    box.process.kill()
    box.exits(-9)


def test_podman_is_asked_when_docker_does_not_know_it(lab, docker):
    running(lab, Engine(lab, "podman"))
    found = outlast.stop(container="trainer", checkpoint_dir="out/saves")
    assert found.checkpoint == str(lab.folder / "saves/step-20")
    assert docker.calls


def test_a_folder_may_be_named_as_the_host_does(lab, docker):
    running(lab, docker)
    assert outlast.stop(container="trainer", checkpoint_dir=lab.folder / "saves").step == 20


@pytest.mark.parametrize(
    ("named", "habit", "code", "step", "stays"),
    [
        ("trainer", "", 0, 20, False),
        ("another", "", 0, None, True),
        ("trainer", "torn", 8, None, True),
    ],
)
def test_a_state_file_counts_only_for_its_own_container(
    lab, docker, named, habit, code, step, stays
):
    running(lab, docker, habit)
    state = lab.script(f"container_name={named}\ncheckpoint_dir=/workspace/out/saves\n", "state")
    found = outlast.stop(container=ID[:12], state_file=state)
    assert (found.exit_code, found.step, state.exists()) == (code, step, stays)


def test_a_state_file_that_the_next_job_has_written_stays(lab, docker):
    running(lab, docker)
    state = lab.script("container_name=trainer\n", "state")
    assert outlast.stop(state_file=state, progress=lambda _: state.write_text("container_name=b"))
    assert state.exists()


def test_a_container_that_is_absent_or_has_exited_is_not_running(lab, docker):
    docker.knows("trainer", 0)
    state = lab.script("container_name=trainer\n", "state")
    assert outlast.stop(container="absent").exit_code == 3
    assert outlast.stop(state_file=state).exit_code == 3
    assert outlast.stop(state_file=lab.folder / "removed").exit_code == 3
    assert state.exists()


@pytest.mark.parametrize("name", ["--format={{.Id}}", "a b", "", "$(true)"])
def test_a_name_never_becomes_a_flag(docker, name):
    with pytest.raises(outlast.UsageError, match="not a container's name"):
        outlast.stop(container=name)
    assert not docker.calls


@pytest.mark.parametrize(
    ("oddity", "complaint"),
    [({"started_at": 1e9}, "not its process here"), ({"Paused": True}, "is paused")],
)
def test_a_container_that_cannot_be_stopped_from_here_is_left_alone(lab, docker, oddity, complaint):
    job = running(lab, docker)
    docker.knows("trainer", job.pid, **oddity)
    with pytest.raises(outlast.UsageError, match=complaint):
        outlast.stop(container="trainer")
    lab.allow("end")
    job.exits()
    assert not lab.notes("signalled")


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [("echo permission denied >&2; exit 1", "permission denied"), ("echo {", "cannot be read")],
)
def test_an_engine_that_fails_does_not_mean_not_running(docker, answer, complaint):
    docker.path.write_text(f"#!/bin/sh\n{answer}\n")
    with pytest.raises(outlast.UsageError, match=complaint):
        outlast.stop(container="trainer")


@pytest.mark.parametrize(
    "contents",
    [
        b"container_name=a\ncheckpoint_dir=/b c=d",
        b'\xef\xbb\xbfcontainer_name = "a"\r\n\r\n# note\r\nother=1\r\ncheckpoint_dir=/b c=d  \r\n',
        b"export CONTAINER_NAME='a' # the job\ncheckpoint_dir=/b\\ c=d # its folder\n",
        "container_name=a\r\ncheckpoint_dir=/b c=d\r\n".encode("utf-16"),
    ],
)
def test_state_files_as_people_write_them(tmp_path, contents):
    (tmp_path / "state").write_bytes(contents)
    state = state_file.read(str(tmp_path / "state"))
    assert (state.container, state.checkpoint_dir) == ("a", "/b c=d")


@pytest.mark.timeout(30)
def test_a_state_file_with_a_very_long_gap_is_read_at_once(tmp_path):
    (tmp_path / "state").write_text(f"container_name=a{' ' * 10**6}b  # c")
    assert state_file.read(str(tmp_path / "state")).container.split() == ["a", "b"]


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"container_name=a\ncontainer_name=b\n", "line 2"),
        (b"container_name: a\n", "write container_name=VALUE"),
        (b"container_name=a\ncheckpoint_dir=$HOME/b\n", "needs a shell"),
        (b'container_name="a\n', "quotes"),
        (b"checkpoint_dir=/b\n", "no container_name= line"),
        (b"\x7fELF\2\1\1\0", "not a small text file"),
        (b"\0\1\2", "not a small text file"),
    ],
)
def test_a_state_file_that_is_unclear_is_refused(tmp_path, docker, contents, complaint):
    (tmp_path / "state").write_bytes(contents)
    with pytest.raises(outlast.UsageError, match=complaint):
        outlast.stop(state_file=tmp_path / "state")
