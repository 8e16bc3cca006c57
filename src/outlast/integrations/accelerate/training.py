"""One training on an ``Accelerator``: an outermost training loop, and the loops inside it.

A step ends where the next turn of any of these loops begins. The script has then done all that it
does for that step, such as counting it, evaluating and saving.
"""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from outlast.core.checkpointing.retention import DEFAULT_KEEP
from outlast.errors import Stop, UsageError
from outlast.integrations.accelerate.loops import Loop
from outlast.integrations.accelerate.prepared import Prepared
from outlast.integrations.accelerate.resume import Resume, find_resume, rank_file
from outlast.integrations.accelerate.turns import END, Record, RunningLoop
from outlast.integrations.recipes import TrainingRecipe
from outlast.integrations.recovery import Recovery
from outlast.integrations.run import RunClient
from outlast.integrations.schedule import SaveSchedule
from outlast.protocol.entries import RetentionHint
from outlast.protocol.values import Cadence, Settings
from outlast.worker.heartbeat import heartbeat

_ADVICE = "Without GPUs, pass cpu=True to the Accelerator."
_LOG_EVERY = 10  # Steps. A script that logs nothing still shows its progress.
_model_uses = 0


class Training:
    def __init__(self, accelerator: Any, wrappers: list[Any], *, has_loaded_state: bool) -> None:
        self.accelerator = accelerator
        self._run = RunClient(accelerator.num_processes, _ADVICE, accelerator.project_dir or ".")
        self._prepared = Prepared(accelerator, wrappers)
        self._foreign = self._prepared.by_id()
        self._recovery = Recovery(self._run)
        self._recipe = TrainingRecipe(self._run)
        self._origin = self._prepared.origin(has_loaded_state=has_loaded_state)
        self._step, self._resume = find_resume(
            self._run, self._recovery, self._recipe, self._prepared, self._origin
        )
        self._has_resumed = self._resume is not None
        self._began_at: float = self._resume.own["began_at"] if self._resume else time.time()
        self._first_step = self._step
        self._saved_step = entry.step if (entry := self._run.latest()) else 0
        cadence: Cadence = self._run.checkpoint_every or Settings().checkpoint_every
        self._schedule = SaveSchedule(self._run, cadence, self._step)
        self._loops: list[RunningLoop] = []
        self._prologues: list[str | None] = []  # For each loop, what is wrong with the code before.
        self._uses_at_turn = _model_uses
        self._watching = contextlib.ExitStack()
        self._own: Record = {}
        self._has_updated = False
        self._metrics: dict[str, Any] = {}
        # No checkpoint holds gradients, so the script must clear those of the last step. These
        # optimizers have yet to show that in this step.
        self._maybe_stale: list[Any] | None = None
        self._keeps_gradients: bool | None = None
        self._has_warned = False
        self.is_recorded = not self._step  # A resume would get past it without training.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the outermost loop."""
        if self._step:
            self._run.mark_trained()
        if any(loader.persistent_workers for loader in self._prepared.loaders):
            self._run.warn("after a resume, persistent loader processes draw other random numbers")
        with self._watching, contextlib.ExitStack() as hooks, self._recovery.guard():
            for optimizer in self._prepared.optimizers:
                hooks.enter_context(optimizer.register_step_pre_hook(self._before_update))
            yield
        self._run.close()

    @contextlib.contextmanager
    def loop(self, loop: Loop, frame: FrameType) -> Iterator[None]:
        self._watching.close()
        if self._resume is not None and self._resume.loop_at(len(self._loops)) != loop.name:
            raise self._lost_way()
        outer = self._loops[-1] if self._loops else None
        running = RunningLoop(loop, frame, self.accelerator, self._foreign, outer)
        running.enter(self._resume.entry_at(len(self._loops)) if self._resume else None)
        self._loops.append(running)
        self._prologues.append(self._check_prologue(outer, loop) if outer else None)
        try:
            yield
            if self._resume is not None:
                raise self._lost_way()
            if outer is None:
                self._save_end()
        finally:
            del self._loops[-1], self._prologues[-1]

    def turns(self, iterable: Iterable[Any]) -> Iterator[Any]:
        running, depth, items = self._loops[-1], len(self._loops) - 1, iter(iterable)
        if (resume := self._resume) is not None:
            saved = resume.turn_at(depth)
            item = running.pass_over(items, saved)
            if resume.loop_at(depth + 1) is None:
                self._load(resume)
            running.restore_turn(saved)
            if saved.get("ending") == "break":
                self._say_finished(running.loop)
                return
            if "ending" not in saved:
                self._watch_model(running.loop)
                yield item
        while (item := running.fetch(items)) is not END:
            self._watching.close()
            heartbeat()
            if self._resume is not None:
                raise self._lost_way()
            if self._has_updated:
                self._end_step()
            self._watch_model(running.loop)
            yield item

    def before_backward(self) -> None:
        if self._maybe_stale:
            self._maybe_stale = list(filter(self._prepared.has_gradients, self._maybe_stale))

    def before_own_save(self) -> None:
        """Accelerate refuses to number a checkpoint like one that the undone steps have left."""
        accelerator, project = self.accelerator, self.accelerator.project_configuration
        if self._has_resumed and project.automatic_checkpoint_naming:
            if accelerator.is_local_main_process:
                folder = f"{accelerator.project_dir}/checkpoints/checkpoint_{project.iteration}"
                if os.path.isdir(folder) and os.path.getmtime(folder) >= self._began_at:
                    shutil.rmtree(folder, ignore_errors=True)
            accelerator.wait_for_everyone()

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._metrics |= metrics
        self._run.log(self._step, metrics)

    def _check_prologue(self, outer: RunningLoop, loop: Loop) -> str | None:
        """A resume runs the outer turn's code up to here again, before the weights are back."""
        has_trained, outer.has_run_inner_loop = outer.has_run_inner_loop, True
        if has_trained or _model_uses > self._uses_at_turn:
            return f"the model is used between the start of a turn and the loop at line {loop.line}"
        return None

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if self._resume is not None:
            raise self._lost_way()
        if self._run.place.is_left_behind:  # Its loop has been made longer, which this refuses.
            self._recipe.check_changes(finished=False, overshot=False)
        if self._maybe_stale is not None:
            self._keeps_gradients = self._keeps_gradients or optimizer in self._maybe_stale
        if not self._has_updated:
            self._has_updated, self._metrics = True, {}
            self._step, self.is_recorded = self._step + 1, False
            self._recovery.before_update(self._own)

    def _end_step(self) -> None:
        prepared, run, step = self._prepared, self._run, self._step
        self._has_updated, self._maybe_stale = False, list(prepared.optimizers)
        if self._keeps_gradients is None and any(map(prepared.has_gradients, prepared.optimizers)):
            return  # The next step will show whether it clears them first.
        self._own = self._capture()
        if (problem := self._own["problem"]) and not self._has_warned:
            self._has_warned = True
            run.warn(
                f"--attach cannot resume this training from step {step}: {problem}. While that"
                " lasts, nothing is saved, not even at a stop. An object can be given to"
                " accelerator.register_for_checkpointing."
            )
        self._recovery.before_update(self._own)
        self._recovery.commit(step, prepared.commit())
        if step <= self._first_step + 2 or step % _LOG_EVERY == 0:
            run.mark_trained()
            run.log(step, {})
        if (is_stopping := run.should_stop()) or self._schedule.is_due(step):
            problem = self._save()
            if is_stopping and problem:
                run.warn(f"step {step} is not saved: {problem}")
                raise Stop

    def _save_end(self) -> None:
        self.is_recorded = self._step == self._saved_step
        if self.is_recorded:
            return
        self._run.mark_trained()
        problem: str | None = "its loop has a `return` or an `else`"
        if self._loops[0].capture_end():
            self._own = self._capture()
            problem = self._save()
        self.is_recorded = problem is None
        if problem and not self._has_warned:
            self._run.warn(
                f"the end of this training is not saved, so another launch would repeat the steps"
                f" after {self._saved_step}: {problem}"
            )

    def _capture(self) -> Record:
        problems = [*self._prologues, *(each.problem for each in self._loops)]
        problems += [self._prepared.problem()]
        if self._keeps_gradients:
            problems += ["the gradients of one step are still there in the next"]
        own = self._prepared.capture_own() | {
            "problem": next(filter(None, problems), None),
            "origin": self._origin,
            "began_at": self._began_at,
            "workers": self._run.world_size,
            "keeps_gradients": self._keeps_gradients,
            "depth": len(self._loops),
        }
        for depth, running in enumerate(self._loops):  # Apart, since only changes are sent.
            own |= {f"entry {depth}": running.entry, f"turn {depth}": running.turn}
        return own

    def _save(self) -> str | None:
        """Returns why it has not saved. At a stop, it raises ``Stop`` if it has."""
        run = self._run

        def write(folder: str) -> None:
            torch.save(self._own, rank_file(folder, run.rank))
            self._recipe.write(folder)
            self._prepared.save(folder)

        problem: str | None = next(filter(None, run.gather(self._own["problem"])), None)
        if problem is None:
            run.save(self._step, self._metrics, RetentionHint(DEFAULT_KEEP), write)
            self._saved_step = self._step
        self._schedule.note_save(self._step)
        return problem

    def _load(self, resume: Resume) -> None:
        self._resume, self._own = None, resume.own
        self._keeps_gradients = resume.own["keeps_gradients"]
        resume.load()
        self._prepared.restore_own(resume.first, resume.own)
        self._run.drop_download()

    def _watch_model(self, loop: Loop) -> None:
        """Counts the model's uses from the start of a turn until an inner loop begins."""
        self._uses_at_turn = _model_uses
        for model in self._prepared.models if not loop.is_innermost else ():
            self._watching.enter_context(model.register_forward_pre_hook(_count_use))
            self._watching.enter_context(model.register_state_dict_pre_hook(_count_use))

    def _say_finished(self, loop: Loop) -> None:
        if self._run.rank == 0:
            print(
                f"outlast: not training: the script left its loop at line {loop.line} after step"
                f" {self._step}. To train anew, choose another --run-dir.",
                file=sys.stderr,
                flush=True,
            )

    def _lost_way(self) -> UsageError:
        assert self._resume is not None
        return UsageError(
            f"the run was in {self._resume.loop_at(self._resume.own['depth'] - 1)} at step"
            f" {self._step}, and {os.path.basename(sys.argv[0])} does not get there any more."
            " Change that back to resume, or choose another --run-dir."
        )


def _count_use(*_: Any) -> None:
    """A function and no method, because a copy of the model would copy the method's object."""
    global _model_uses
    _model_uses += 1
