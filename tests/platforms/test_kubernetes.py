"""The example's Job: against the schema, as pods in namespaces, and under a real controller."""

import copy
import signal

import kubernetes_validate
import pytest

from support.environments.control_plane import ControlPlane
from support.environments.pods import IndexedJob, manifests
from support.runs import ROOT, SCRIPTS, wait_until
from support.training import result, trainer, undisturbed

COUNTER = SCRIPTS / "no_torch/counter.py"


@pytest.fixture
def job(lab):
    job = IndexedJob(lab)
    yield job
    job.close()


@pytest.mark.parametrize("version", ["1.31", kubernetes_validate.latest_version()])
def test_the_manifests_fit_the_schema(version):
    found = manifests()
    assert set(found) == {"Service", "PersistentVolumeClaim", "Job"}
    for manifest in found.values():
        kubernetes_validate.validate(manifest, version, strict=True)
    misspelt = copy.deepcopy(found["Job"])
    misspelt["spec"]["podFailurePolicy"]["rules"][0]["onExitCode"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="onExitCode"):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_the_manifests_fit_each_other():
    found = manifests()
    service, job = found["Service"], found["Job"]
    pod = job["spec"]["template"]["spec"]
    flags = dict(word.split("=") for word in pod["containers"][0]["command"][2:])
    assert (service["spec"]["clusterIP"], service["metadata"]["name"]) == ("None", pod["subdomain"])
    assert service["spec"]["selector"] == {"batch.kubernetes.io/job-name": job["metadata"]["name"]}
    assert int(flags["--nnodes"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert int(flags["--shutdown-timeout"][:-1]) * 60 < pod["terminationGracePeriodSeconds"]
    assert pod["restartPolicy"] == "Never"  # A failure policy demands it.
    claim = pod["volumes"][0]["persistentVolumeClaim"]["claimName"]
    assert claim == found["PersistentVolumeClaim"]["metadata"]["name"]


@pytest.mark.long
def test_evicting_each_pod_in_turn_gives_the_same_weights(job, lab):
    script = trainer(steps=80, slow=1)
    pods = [job.start(index, *script) for index in range(2)]
    for round_, index in enumerate([1, 0], 1):
        lab.wait_for_events("group_formed", round_)
        lab.wait_for_notes("step", len(lab.notes("step")) + 2)
        job.evict(pods[index])
        assert job.action(pods[index].exits(75).process.returncode) == "Ignore"
        assert lab.checkpoints()[-1] == f"step-{lab.notes('step')[-1]['step']:08}"
        pods[index] = job.start(index, *script)
    lab.allow("hurry")
    for pod in pods:
        pod.exits(0)
    assert [note["step"] for note in lab.notes("step", rank=0)] == list(range(1, 81))
    assert result(lab)["digest"] == undisturbed(2, steps=80)["digest"]


@pytest.fixture
def control_plane(lab):
    plane = ControlPlane(lab)
    yield plane
    plane.close()


@pytest.mark.long
def test_a_real_job_controller_restarts_stopped_pods_for_free_and_ends_at_bad_usage(
    control_plane, job, lab
):
    plane, running = control_plane, {}
    script, example = trainer(steps=200, slow=1), ROOT / "examples/kubernetes/job.yaml"

    def start(count, *arguments):
        for pod in [plane.schedule() for _ in range(count)]:
            index = int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])
            assert (pod["spec"]["hostname"], pod["spec"]["subdomain"]) == (f"gpt-{index}", "gpt")
            assert "JOB_COMPLETION_INDEX" in str(pod["spec"]["containers"][0]["env"])
            running[index] = pod, job.start(index, *arguments)

    def end(indices, code):
        for index in indices:
            plane.report_exit(running[index][0], running[index][1].exits(code).process.returncode)

    def terminate(*indices):
        lab.wait_for_notes("step", len(lab.notes("step")) + 2)
        for index in indices:
            assert plane.await_deletion(running[index][0]) == 600
            job.evict(running[index][1])
        end(indices, 75)

    plane.kubectl("create", "secret", "generic", "gpt-token", "--from-literal=token=dummy")
    plane.kubectl("apply", "--validate=strict", "-f", example)
    start(2, *script)
    plane.post(running[0][0], "eviction", "policy/v1")
    terminate(0)
    start(1, *script)
    plane.kubectl("patch", "job/gpt", "-p", '{"spec": {"suspend": true}}')
    terminate(0, 1)
    plane.kubectl("patch", "job/gpt", "-p", '{"spec": {"suspend": false}}')
    lab.allow("hurry")
    start(2, *script)
    end([0, 1], 0)
    status = plane.await_condition("gpt", "Complete")
    assert (status["succeeded"], status.get("failed", 0)) == (2, 0)
    assert [note["step"] for note in lab.notes("step", rank=0)] == list(range(1, 201))
    assert result(lab)["digest"] == undisturbed(2, steps=200)["digest"]

    plane.kubectl("delete", "job/gpt", "--wait=false")
    plane.kubectl("apply", "-f", example)
    start(1, "--keep=none", *script)
    end([index for index, (_, pod) in running.items() if pod is lab.runs[-1]], 2)
    conditions = plane.await_condition("gpt", "FailureTarget")["conditions"]
    assert conditions[0]["reason"] == "PodFailurePolicy"


def test_the_example_s_own_script_saves_when_the_job_is_deleted(job, lab):
    pods = [job.start(index) for index in range(2)]
    wait_until(lambda: any("step    1" in pod.output for pod in pods), lab.consoles)
    for pod in pods:
        job.evict(pod)
    for pod in pods:
        pod.exits(75)
    assert len(lab.checkpoints()) == 1


def test_with_a_range_of_nodes_the_others_go_on_meanwhile(job, lab):
    script = ["--nnodes=1:2", "--rdzv-conf=last_call_timeout=600", COUNTER, "plain", "it"]
    pods = [job.start(index, *script) for index in range(2)]
    lab.wait_for_notes("began", 2, size=2)
    job.evict(pods[0])
    pods[0].exits(75)
    lab.wait_for_notes("began", size=1)
    pods[0] = job.start(0, *script)
    lab.wait_for_notes("began", 4, size=2)
    lab.allow("it-end")
    for pod in pods:
        pod.exits(0)


def test_it_waits_for_the_head_s_name_and_needs_no_volume_for_a_plain_script(job, lab):
    job.drop_flag("--run-dir")
    script = ["--node-timeout=600", COUNTER, "plain", "it"]
    head = job.start(0, *script, published=False)
    other = job.start(1, *script)
    other.wait_for("waiting for the coordinator: gpt-0.gpt.default.svc.cluster.local:29400")
    assert not lab.notes("began")
    job.publish(*head.dns)
    lab.wait_for_notes("began", 2)
    job.evict(head)
    head.exits(75)
    head = job.start(0, *script)  # At another address.
    resumed = lab.wait_for_notes("began", 4)[2:]
    lab.allow("it-end")
    head.exits(0), other.exits(0)
    assert sorted(n["step"] for n in resumed) == sorted(n["step"] for n in lab.notes("saved"))


@pytest.mark.parametrize("index", [0, 1])
def test_an_index_that_runs_twice(job, lab, index):
    script = [COUNTER, "report", "it"]
    pods = [job.start(each, *script) for each in range(2)]
    lab.wait_for_events("checkpoint_committed")
    surplus, twin = job.start(index, *script), job.start(index, *script)
    for pod in (surplus, twin):
        pod.wait_for(f"node rank {index} is taken; standing by")
    job.evict(surplus)
    surplus.exits(75)
    assert len(lab.notes("began")) == 2

    job.evict(pods[index])
    pods[index].exits(75)
    twin.exits(0), pods[1 - index].exits(0)
    steps = [note["step"] for note in lab.notes("reporting", rank=0)]
    assert steps == list(range(1, len(steps) + 1))


def test_a_job_of_one_pod_that_runs_twice(job, lab):
    script = ["--nnodes=1", COUNTER, "plain", "it"]
    first = job.start(0, *script)
    lab.wait_for_notes("began")
    twin = job.start(0, *script)
    twin.wait_for("which this node is to replace")
    job.evict(first)
    first.exits(75)
    assert lab.wait_for_notes("began", 2)[1]["step"] == lab.notes("saved")[0]["step"]
    lab.allow("it-end")
    twin.exits(0)


@pytest.mark.parametrize("script", [trainer(), [COUNTER, "report", "it"]], ids=["state", "report"])
def test_a_job_that_checkpoints_must_name_a_run_folder(job, lab, script):
    job.drop_flag("--run-dir")
    pod = job.start(0, "--nnodes=1", *script).exits(2)
    assert "would vanish with the pod. Give it a --run-dir" in pod.output
    assert job.action(2) == "FailJob"
    assert not lab.notes("step")


def test_a_pod_with_no_subdomain_is_told_what_it_lacks(job):
    del job.pod["subdomain"]
    assert "Set the pod's `subdomain`" in job.start(1, COUNTER).exits(2).output
    assert "--master-addr" in job.start(1, COUNTER, name="machine").exits(2).output


@pytest.mark.parametrize("operator", ["trainer", "elastic"])
def test_kubeflow_s_variables(job, lab, operator):
    job.drop_flag("--n")
    lab.allow("it-end")
    pods = []
    for index in (1, 0):
        variables = {"NNODES": "2", "NODE_RANK": str(index), "MASTER_ADDR": "kf-node-0-0.gpt"}
        if operator == "elastic":
            variables = {"NNODES": "2:2", "RDZV_BACKEND": "c10d", "STANDALONE": ""}
            variables |= {"RDZV_ENDPOINT": "kf-node-0-0:23456", "RDZV_ID": "none"}
        env = {f"PET_{k}": v for k, v in (variables | {"NPROC_PER_NODE": "2"}).items()}
        own = index if operator == "trainer" else None
        pods.append(job.start(own, COUNTER, "plain", "it", name=f"kf-node-0-{index}", env=env))
    for pod in pods:
        pod.exits(0)
    assert sorted((n["rank"], n["size"]) for n in lab.notes("began")) == [(r, 4) for r in range(4)]


def test_as_pid_1_it_reaps_what_kubectl_exec_leaves_behind(job, lab):
    pod = job.start(0, "--nnodes=1", COUNTER, "plain", "it")
    lab.wait_for_notes("began")
    main = job.main_process(pod)
    before = set(main.children())
    enter = ["nsenter", f"--target={main.pid}", "--pid"]
    lab.spawn(*enter, "sh", "-c", "sleep 600 &").exits(0)
    (orphan,) = set(main.children()) - before
    orphan.send_signal(signal.SIGKILL)
    wait_until(lambda: set(main.children()) == before, "the orphan is not reaped")
    job.evict(pod)
    pod.exits(75)
    assert lab.notes("saved")


def test_as_pid_1_it_obeys_sigterm_while_it_is_still_starting(job, lab):
    slow = "import kit; kit.note('importing'); kit.sleep_for_ever()"
    path = f"{lab.script(slow, 'slow/msgspec.py').parent}:{SCRIPTS}"
    pod = job.start(0, COUNTER, env={"PYTHONPATH": path})
    lab.wait_for_notes("importing")
    job.evict(pod)
    pod.exits(75)
