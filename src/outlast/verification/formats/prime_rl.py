"""prime-rl: ``step_N/`` with a DCP in ``trainer/``, and ``orchestrator/progress.pt``."""

from outlast.verification.checks.inspection import Inspection
from outlast.verification.checks.naming import absent_ranks, step_in
from outlast.verification.formats import dcp, loose, torch_save
from outlast.verification.readers import trees
from outlast.verification.readers.files import Place

_PROGRESS = "orchestrator/progress.pt"
_METADATA = f"trainer/{dcp.METADATA}"
_PARTS = ("model", "optimizers", "scheduler", "progress")


def matches(place: Place) -> bool:
    return ("trainer" in place.names and dcp.matches(place / "trainer")) or (
        "orchestrator" in place.names and step_in(place.name) is not None
    )


def check(inspection: Inspection) -> None:
    place = inspection.place
    trainer = dcp.check(inspection, "trainer/")
    inspection.roots += [{"trainer": trainer}, trainer]
    if trainer:
        for part in _PARTS:
            if not any(key.startswith(f"app.{part.removesuffix('s')}") for key in trainer):
                inspection.problem(_METADATA, f"has no key under app.{part}")
        inspection.checked("the trainer has model, optimizer, scheduler and progress keys")
        inspection.step = inspection.count("app.progress.step")
        if inspection.step is None:
            inspection.problem("trainer", "has no readable step in app.progress.step")
    loaders = loose.files_in(place / "trainer/dataloader")
    loaders += absent_ranks(loaders, r"rank_(\d+)\.pt")
    loose.check(inspection, [f"trainer/dataloader/{name}" for name in loaders])
    if loaders and "orchestrator" not in place.names:
        inspection.skipped("an orchestrator: with its own data loaders, this is a supervised run")
    else:
        _check_orchestrator(inspection)


def _check_orchestrator(inspection: Inspection) -> None:
    saved = torch_save.check(inspection, _PROGRESS)
    inspection.roots.append({"orchestrator": saved})
    if saved.get() is None:
        if not any(problem.file.endswith(_PROGRESS) for problem in inspection.problems):
            inspection.problem(_PROGRESS, "holds nothing")
        return
    if inspection.find("orchestrator.train_source") is trees.MISSING:
        inspection.problem(_PROGRESS, "has no train_source")
    found = inspection.count("orchestrator.progress.step")
    step = step_in(inspection.place.name) if inspection.step is None else inspection.step
    if found is None:
        inspection.problem(_PROGRESS, "has no progress.step")
    elif step is not None and found not in (step, step + 1):
        fitting = f"{step + 1} for an interval save, or {step} for the final one"
        inspection.problem(_PROGRESS, f"is at step {found}, and should be at {fitting}")
    elif step is not None:
        save = "the final save" if found == step else "an interval save"
        inspection.checked(f"the orchestrator has train_source, and step {found} fits {save}")
