"""``engine="ray"`` on real Ray clusters. Starting one is slow, so each test has several acts."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from support.environments.ray_cluster import RayCluster
from support.runs import PATIENCE_S, ROOT, SCRIPTS, is_alive, read_lines, wait_until

DRIVER = SCRIPTS / "ray_driver.py"


@pytest.fixture
def ray(lab):
    cluster = RayCluster(lab)
    yield cluster
    cluster.close()


def start(ray, **cpus):
    for name, count in cpus.items():
        ray.add(name, count)


def launch(lab, index, size, run="run"):
    """The nodes of a launch by rank, and its first step, once all have made that."""
    notes = lab.wait_for_notes("stepped", index + size, run=run)[index : index + size]
    assert {note["size"] for note in notes} == {size}
    return "".join(n["node"] for n in sorted(notes, key=lambda n: n["rank"])), notes[0]["first"]


def ended(lab, run="run"):
    return lab.wait_for_notes("ended", run=run)[0]


@pytest.mark.long
def test_workers_are_placed_by_resources_and_use_the_clusters_actors(ray, lab):
    (lab.folder / "hidden").mkdir()
    (lab.folder / "modules").mkdir()
    lab.script("WORD = 'shipped'", "modules/shipped/__init__.py")
    ray.add("a", 1, "--num-gpus=1", '--resources={"tape": 2}')
    ray.add("b", 2, "--num-gpus=2", '--resources={"tape": 5}', hidden=lab.folder / "hidden")
    driver = ray.drive(DRIVER, "actors")
    (holding,) = lab.wait_for_notes("holding")
    free = {name: holding["free"].get(name, 0) for name in ("CPU", "GPU", "tape")}
    assert free == {"CPU": 0, "GPU": 1.5, "tape": 1}
    agents = ray.processes(kinds=["outlast.train.launch.agent_main"])
    assert len(agents) == 2
    for agent in agents:
        (fork_server,) = agent.children()
        links = map(os.readlink, Path(f"/proc/{fork_server.pid}/fd").iterdir())
        assert sum(link.startswith("socket:") for link in links) == 1  # Its agent's, and not Ray's.
    lab.allow("looked")
    workers = sorted(lab.notes("worker"), key=lambda note: note["rank"])
    assert [(w["node"], w["ray_node"], w["local_size"]) for w in workers] == [
        *[("b", ray.address("b"), 2)] * 2,
        ("a", ray.address("a"), 1),
    ]
    assert {(w["word"], len(w["variables"][0]), w["variables"][1]) for w in workers} == {
        ("shipped", 1, "1")
    }
    validated = {"totals": [15, 15, 15], "task": ["shipped", "yes"]}
    assert ended(lab)["value"] == [[validated, "VALIDATED"]]
    driver.wait_for("said by rank")
    assert lab.wait_for_notes("freed")[0]["total"] == 15

    failed = ended(lab, "failing")
    assert failed["causes"] == {"2": "KeyError('on the other node')"}
    tokens = [{note["token"] for note in lab.notes(what)} for what in ("worker", "failing")]
    assert len(tokens[0]) == len(tokens[1]) == 1
    assert tokens[0] != tokens[1]

    blind = ended(lab, "blind")
    assert blind["error"] == "UsageError"
    assert "storage_path that the trainer and every node share" in blind["text"]
    assert not list((lab.folder / "hidden/blind").iterdir())

    crowded = ended(lab, "crowded")
    assert crowded["error"] == "JoinTimeout"
    assert "2 workers with 1 CPU, 4 tape each; it has room for 1" in crowded["text"]
    driver.exits()
    assert set(lab.notes("groups")[0]["states"]) == {"REMOVED"}  # It asked, and took that back.
    ray.wait_until_clear()


def test_a_lost_node_is_replaced_and_counts_as_a_failure(ray, lab):
    start(ray, a=0, b=1, c=1)
    driver = ray.drive(DRIVER, "fixed")
    assert launch(lab, 0, 2) == ("bc", 1)
    ray.remove("b")  # The coordinator's.
    driver.wait_for("for room in the Ray cluster for 1 worker with 1 CPU each")
    ray.add("d", 1)
    nodes, first = launch(lab, 2, 2)
    assert nodes == "cd"
    assert first > 1
    assert len(lab.events("run_started", takeover=True)) == 1

    doomed = [process.pid for process in ray.processes("d")]
    (agent,) = ray.processes("d", ["outlast.train.launch.agent_main"])
    agent.parent().kill()  # Its actor. The node stays, and has room again.
    wait_until(lambda: not any(map(is_alive, doomed)), "the actor's processes are left")
    nodes, later = launch(lab, 4, 2)
    assert nodes == "cd"
    assert later > first
    assert [event["restarts"] for event in lab.events("workers_launched")] == [0, 1, 2]

    ray.remove("d")
    failed = ended(lab)
    assert failed["error"] == "WorkerGroupError"
    assert f"{ray.address('d')} was lost" in failed["text"]
    assert "all 2 restarts are used" in failed["text"]
    driver.exits()
    ray.wait_until_clear()


@pytest.mark.long
def test_a_range_goes_on_without_a_node_and_grows_again(ray, lab):
    start(ray, a=0, b=1, c=1)
    driver = ray.drive(DRIVER, "elastic")
    assert launch(lab, 0, 2) == ("bc", 1)
    ray.remove("b")
    assert launch(lab, 2, 1)[0] == "c"
    ray.add("e", 1, hidden=lab.run_dir)
    driver.wait_for(f"the Ray node at {ray.address('e')} is left out: it does not see")
    ray.remove("e")
    ray.add("d", 1)
    assert launch(lab, 3, 2)[0] == "cd"
    lab.allow("run")
    last = ended(lab)["value"]
    assert {f"n{number}" for number in range(1, last + 1)} <= set(lab.checkpoints())

    launch(lab, 0, 2, "short")
    ray.remove("d")
    text = ended(lab, "short")["text"]
    assert "JoinTimeout after 10 s: 1 worker of the 2 needed" in text
    assert "no room in the Ray cluster for 1 worker with 1 CPU each" in text
    driver.exits()
    ray.wait_until_clear()


@pytest.mark.long
def test_losing_every_agent_counts_too_and_ending_the_driver_leaves_nothing(ray, lab):
    start(ray, a=1)
    driver = ray.drive(DRIVER, "alone")
    launch(lab, 0, 1)
    (agent,) = ray.processes(kinds=["outlast.train.launch.agent_main"])
    agent.kill()
    assert launch(lab, 1, 1)[1] > 1
    (agent,) = ray.processes(kinds=["outlast.train.launch.agent_main"])
    agent.parent().kill()
    assert "its actor has died" in ended(lab)["text"]
    assert "all 1 restarts are used" in ended(lab)["text"]
    driver.exits()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
        driver = ray.drive(DRIVER, "signalled", number.name)
        launch(lab, 0, 2, number.name)
        (agent,) = ray.processes(kinds=["outlast.train.launch.agent_main"])
        tree = [process.pid for process in (agent, *agent.children(recursive=True))]
        psutil.Process(driver.pid).children()[0].send_signal(number)
        code = driver.process.wait(PATIENCE_S)
        assert (code == 75) == (number == signal.SIGTERM), driver.output
        assert ("KeyboardInterrupt" in driver.output) == (number == signal.SIGINT)
        assert number == signal.SIGKILL or not any(map(is_alive, tree))
        ray.wait_until_clear()
    events = [record["event"] for record in read_lines(lab.folder / "SIGTERM/events.jsonl")]
    assert "checkpoint_committed" in events[events.index("stop_requested") :]
    assert "worker_failed" not in events


@pytest.mark.long
def test_the_example_trains_on_two_nodes(ray, lab):
    start(ray, a=1, b=1)
    output = ray.drive(ROOT / "examples/ray_cluster.py", lab.folder, "--epochs=3").exits().output
    assert f"Nodes that trained: {ray.address('a')} {ray.address('b')}" in output
    assert float(output.partition("Held-out loss: ")[2].split()[0]) < 0.01
    ray.wait_until_clear()


FIT = "from outlast import train; train.DataParallelTrainer(len, engine='ray').fit()"


def test_without_a_cluster_none_is_started(ray, lab):
    run = ray.alone("-c", FIT).exits(1)
    assert "UsageError: engine='ray' found no Ray cluster" in run.output


def test_ray_stays_an_extra(lab):
    code = "import sys, outlast.train; assert 'ray' not in sys.modules; sys.modules['ray'] = None;"
    run = lab.spawn(sys.executable, "-c", code + FIT).exits(1)
    assert "needs Outlast's `ray` extra" in run.output


@pytest.mark.long
def test_the_workers_of_a_quarantined_node_move_to_another(ray, lab):
    start(ray, a=0, b=1, c=1, d=1)
    driver = ray.drive(DRIVER, "sick")
    assert sorted(launch(lab, 0, 2)[0]) == ["c", "d"]
    (event,) = lab.events("node_quarantined")
    assert event["entry"]["name"].endswith(f"@{ray.address('b')}")
    lab.allow("run")
    assert "value" in ended(lab)
    driver.exits()
