"""The versions, and how far the trial processes have come."""

from collections.abc import Iterator

from outlast.doctor.messages import Stage, Trial
from outlast.doctor.record import Finding, NodeRecord
from outlast.wording import count, duration

_NCCL_LOG = "For NCCL's own log, set NCCL_DEBUG=INFO and NCCL_DEBUG_FILE=nccl-%h-%p.log."
_RESTARTS = (
    "A job then restarts its workers after a failure, and does not regroup them in place. Try a"
    f" newer torch and driver. {_NCCL_LOG}"
)
_FAILURES: dict[Stage, Finding] = {
    "import": Finding(
        "problem",
        "torch",
        "importing torch",
        "Install torch again. If its file system is only slow, raise --timeout.",
    ),
    "version": Finding(
        "warning", "torch", "checking torch", "Until that is mended, only plain scripts can run."
    ),
    "gloo": Finding(
        "problem",
        "torch",
        "connecting gloo",
        "Mend what its peers report first. Then set GLOO_SOCKET_IFNAME to an interface that all"
        " nodes reach, or give --local-addr.",
    ),
    "gpu": Finding(
        "problem",
        "gpus",
        "computing",
        "Install a torch that is built for this GPU and driver. If only this GPU fails, leave it"
        " out of CUDA_VISIBLE_DEVICES, and have it checked.",
    ),
    "nccl": Finding(
        "problem",
        "gpus",
        "connecting NCCL",
        f"Check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and /dev/shm. {_NCCL_LOG}",
    ),
    "abort": Finding("warning", "gpus", "aborting NCCL", _RESTARTS),
    "reinit": Finding("warning", "gpus", "connecting NCCL after an abort", _RESTARTS),
}


def judge(nodes: list[NodeRecord]) -> Iterator[Finding]:
    for node in nodes:
        yield from _of_machine(node)
        for index, trial in enumerate(node.trials):
            if trial.problem:
                yield _of_failure(node, index, trial)
    yield from _of_versions(nodes)
    trials = [trial for node in nodes for trial in node.trials]
    if trials and all("gloo" in trial.seconds for trial in trials):
        yield Finding("ok", "torch", f"gloo works in {count(len(trials), 'rank')}")
    if whole := [trial for trial in trials if "reinit" in trial.seconds]:
        seconds = max(trial.seconds["abort"] + trial.seconds["reinit"] for trial in whole)
        kinds = ", ".join(sorted({trial.gpu for trial in whole}))
        text = (
            f"{count(len(whole), 'GPU')} ({kinds}) aborted NCCL {whole[0].nccl} and connected it"
            f" again in {duration(seconds)}"
        )
        yield Finding("ok", "gpus", text)


def _of_machine(node: NodeRecord) -> Iterator[Finding]:
    machine, names = node.machine, [node.name]
    if not machine.torch:
        advice = "Unless the job uses another framework: pip install torch numpy"
        yield Finding("warning", "torch", "torch is not installed", advice, names)
    if machine.busy_gpus:
        text = f"GPU {', '.join(machine.busy_gpus)} is in use, so no GPU was tried"
        advice = "End what runs there, or leave it out of CUDA_VISIBLE_DEVICES."
        yield Finding("warning", "gpus", text, advice, names)
    if 0 < len(machine.gpus) < machine.workers:
        text = f"{machine.workers} workers share {count(len(machine.gpus), 'GPU')}"
        advice = "NCCL needs a GPU for each worker: use --nproc-per-node gpu."
        yield Finding("warning", "gpus", text, advice, names)


def _of_failure(node: NodeRecord, index: int, trial: Trial) -> Finding:
    kind = _FAILURES[trial.stage]
    where = f" on GPU {node.machine.gpus[index]}" if trial.stage == "gpu" else ""
    text = f"{kind.text}{where} failed: {trial.problem}"
    return Finding(kind.level, kind.topic, text, kind.advice, [node.name])


def _of_versions(nodes: list[NodeRecord]) -> Iterator[Finding]:
    by_versions: dict[str, list[str]] = {}
    for node in nodes:
        machine = node.machine
        versions = {
            "Python": machine.python,
            "torch": machine.torch,
            "driver": machine.driver,
        }
        text = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
        by_versions.setdefault(text + ", no GPU" * (not machine.gpus), []).append(node.name)
    ranked = sorted(by_versions.items(), key=lambda item: -len(item[1]))
    for usual, _ in ranked[:1]:
        yield Finding("ok", "torch", usual)
        for text, names in ranked[1:]:
            advice = "Give all nodes the same, or ranks may round differently or fail to connect."
            yield Finding("warning", "torch", f"{text}; others have {usual}", advice, names)
