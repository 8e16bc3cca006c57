"""One training on an ``Accelerator``: an outermost training loop, and the loops inside it.

A step ends where the next turn of any of these loops begins. The script has then done all that it
does for that step, such as counting it, evaluating and saving. That may take long, so the state is
also committed on the way: at the loop's midpoint, and where an inner loop ends.
"""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from outlast.errors import Stop, UsageError
from outlast.integrations.accelerate.bad_steps import BadSteps, Feed
from outlast.integrations.accelerate.commits import Check, Commits
from outlast.integrations.accelerate.prepared import Prepared
from outlast.integrations.accelerate.resizing import Resizing
from outlast.integrations.accelerate.resume import Resume, find_resume
from outlast.integrations.accelerate.source.loops import Loop
from outlast.integrations.accelerate.turns import END, Record, RunningLoop
from outlast.integrations.recipes import TrainingRecipe
from outlast.integrations.run import RunClient
from outlast.integrations.schedule import SaveSchedule
from outlast.protocol.values import Cadence, Settings
from outlast.worker.heartbeat import heartbeat

_ADVICE = "Without GPUs, pass cpu=True to the Accelerator."
_LOG_EVERY = 10  # Steps. A script that logs nothing still shows its progress.
_AUDITED_STEPS, _AUDIT_EVERY = 3, 64  # A launch's first steps, and some later ones.
_model_uses = 0


class Training:
    def __init__(self, accelerator: Any, wrappers: list[Any], *, has_loaded_state: bool) -> None:
        self.accelerator = accelerator
        self._run = RunClient(accelerator.num_processes, _ADVICE, accelerator.project_dir or ".")
        self._prepared = Prepared(accelerator, wrappers)
        self._foreign = self._prepared.by_id()
        self._recipe = TrainingRecipe(self._run)
        self._commits = Commits(self._run, self._prepared, self._recipe)
        self._resizing = Resizing(accelerator, self._prepared)
        self._origin = self._prepared.origin(has_loaded_state=has_loaded_state)
        self._step, self._resume = find_resume(
            self._run, self._commits.recovery, self._recipe, self._prepared, self._origin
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
        self._sought: Record | None = None  # The turn, while a resume goes to its midpoint.
        self._has_updated = False
        self._bad_steps = BadSteps(
            accelerator,
            self._prepared,
            self._run,
            self._commits.recovery,
            next_step=lambda: self._step + (not self._has_updated),
            can_go_back=lambda: not self._commits.own.get("problem"),
        )
        self._uses_midpoints = self._prepared.is_replicated
        self._shares_before_update = self._prepared.trains_only_models()
        self._update_changes_record = False
        self._is_midpoint_shared = self._has_passed_midpoint = False  # In this step.
        self._is_step_saved = True  # A checkpoint of this step, if there is one, has all of it.
        self._metrics: dict[str, Any] = {}
        # No checkpoint holds gradients, so the script must clear those of the last step. These
        # optimizers have yet to show that in this step.
        self._maybe_stale: list[Any] | None = None
        self._keeps_gradients: bool | None = None
        self._has_warned = False
        self.is_recorded = not self._step  # A resume would get past it without training.

    @property
    def is_seeking(self) -> bool:
        return self._sought is not None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the outermost loop."""
        if self._step:
            self._run.mark_trained()
        if any(loader.persistent_workers for loader in self._prepared.loaders):
            self._run.warn("after a resume, persistent loader processes draw other random numbers")
        with (
            self._watching,
            self._bad_steps.watching_updates(self._before_update),
            self._commits.guard(),
        ):
            yield
        self._run.close()

    @contextlib.contextmanager
    def loop(self, loop: Loop, frame: FrameType) -> Iterator[None]:
        self._watching.close()
        if self._resume is not None and self._resume.loop_at(len(self._loops)) != loop.name:
            raise self._lost_way()
        outer = self._loops[-1] if self._loops else None
        running = RunningLoop(loop, frame, self.accelerator, self._foreign, outer)
        if outer is None:
            self._fit_to_workers(running)
        running.enter(self._resume.entry_at(len(self._loops)) if self._resume else None)
        self._loops.append(running)
        self._prologues.append(self._check_prologue(outer, loop) if outer else None)
        try:
            yield
            if self._resume is not None:
                raise self._lost_way()
            self._bad_steps.end_batch()
            if outer is None:
                self._save_end()
            elif self._has_updated and running.capture_end():
                self._end_inner_loop()
        except Exception as error:
            self._bad_steps.answer(error)
            raise
        finally:
            del self._loops[-1], self._prologues[-1]

    def turns(self, iterable: Iterable[Any]) -> Iterator[Any]:
        running, depth, items = self._loops[-1], len(self._loops) - 1, iter(iterable)
        feed = Feed(iterable if running.loop.is_innermost else (), self._run.world_size)
        if self._has_resumed and feed.replace_processes():
            running.enter_again()
        items = feed.opened(items)
        if (resume := self._resume) is not None:
            saved = self._resizing.turn_on_these_workers(running.loop, resume.turn_at(depth))
            item = running.pass_over(items, saved)
            if resume.loop_at(depth + 1) is None:
                self._load(resume, running, saved)
            if not self.is_seeking:
                running.restore_turn(saved)
            if saved.get("ending") == "break":
                if not depth:
                    self._say_finished(running.loop)
                return
            if "ending" not in saved:
                yield from self._turns_for(running, feed, item)
        while (item := self._fetch(running, items)) is not END:
            self._watching.close()
            heartbeat()
            if self._resume is not None:
                raise self._lost_way()
            if self._has_updated:
                self._end_step()
            yield from self._turns_for(running, feed, item)

    def midpoint(self, frame: FrameType) -> None:
        running = self._loops[-1]
        if self._sought is not None:
            running.restore_turn(self._sought)
            self._sought = None
        # The end of an inner loop, in a function that this one calls, has served already.
        is_new = self._has_updated and not running.has_run_inner_loop
        if not (is_new and self._uses_midpoints and frame is running.frame):
            return
        if self._bad_steps.guard.has_skipped:  # The rest of the turn may add a NaN to a sum.
            return
        self._has_passed_midpoint = True
        if self._may_keep_gradients():
            return
        if not self._is_midpoint_shared:
            running.capture_midpoint()
            self._commits.share(self._capture())
        elif self._is_audited() and not running.is_as_captured():
            # Some optimizers draw random numbers, and a variable may be a view of a weight. The
            # others hear of it at the step's end: a collective here could cost the whole step.
            self._update_changes_record = True
            self._commits.pass_over()
            return
        self._commits.commit(self._step, self._large_values(), self._metrics, is_last=False)

    def begin_batch(self) -> None:
        """From here to the end of the backward pass, a rank that makes no progress hangs."""
        self._run.watch_for_hangs(self._step > self._first_step)

    def backward(self, backward: Callable[[Any], Any], loss: Any) -> Any:
        if self._maybe_stale:
            self._maybe_stale = list(filter(self._prepared.has_gradients, self._maybe_stale))
        self.begin_batch()
        try:
            return self._bad_steps.backward(backward, loss, self._loops[-1].variables)
        finally:
            self._run.watch_for_hangs(False)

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

    def _turns_for(self, running: RunningLoop, feed: Feed, item: Any) -> Iterator[Any]:
        self._watch_model(running.loop)
        if running.loop.is_innermost and not self.is_seeking:
            yield from self._bad_steps.turns(feed, running.variables, item)
        else:
            yield item
            self._bad_steps.end_batch()

    def _fetch(self, running: RunningLoop, items: Iterator[Any]) -> Any:
        self._run.watch_for_hangs(running.loop.is_innermost and self._step > self._first_step)
        try:
            return running.fetch(items)
        finally:
            self._run.watch_for_hangs(False)

    def _fit_to_workers(self, outermost: RunningLoop) -> None:
        first = self._resume.first if self._resume else {}
        has_left_loop = first.get("turn 0", {}).get("ending") == "break"
        before = None if has_left_loop else first.get("batch")
        numbers = self._run.broadcast(outermost.variables.first_integers())
        if notice := self._resizing.begin(numbers, before, first.get("workers", 0)):
            self._run.warn(notice)

    def _check_prologue(self, outer: RunningLoop, loop: Loop) -> str | None:
        """A resume runs the outer turn's code up to here again, before the weights are back."""
        has_trained, outer.has_run_inner_loop = outer.has_run_inner_loop, True
        if has_trained or _model_uses > self._uses_at_turn:
            return f"the model is used between the start of a turn and the loop at line {loop.line}"
        return None

    def _before_update(self, optimizer: Any) -> None:
        if self._resume is not None:
            raise self._lost_way()
        if self._run.place.is_left_behind:  # Its loop has been made longer, which this refuses.
            self._recipe.check_changes(finished=False, overshot=False)
        if self._maybe_stale is not None:
            self._keeps_gradients = self._keeps_gradients or optimizer in self._maybe_stale
        # A resume from the midpoint would lack the gradients for an update after it.
        self._uses_midpoints &= not self._has_passed_midpoint
        running = self._loops[-1]
        if not self._has_updated:
            self._has_updated, self._metrics = True, {}
            self._step, self.is_recorded = self._step + 1, False
            self._resizing.note_loop(running.loop, running.frame, running.loader())
        if self._bad_steps.guard.has_skipped:  # No weight changes, so the last commit can stay.
            return
        # With the midpoint's record shared now, a rank that dies in the update costs nothing more.
        is_last = running.frame.f_lineno == running.loop.step_line
        if is_last and self._uses_midpoints and self._shares_before_update:
            running.capture_midpoint()
            self._is_midpoint_shared = True
        self._commits.before_update(self._capture() if self._is_midpoint_shared else None)

    def _is_audited(self) -> bool:
        return self._step <= self._first_step + _AUDITED_STEPS or self._step % _AUDIT_EVERY == 0

    def _end_inner_loop(self) -> None:
        """A resume from here repeats the rest of the step, such as the epoch's evaluation."""
        if self._may_keep_gradients():
            return
        self._commits.share(self._capture())
        self._commits.commit(self._step, self._large_values(), self._metrics, is_last=False)
        if self._run.should_stop():
            self._save(self._commits.own)  # If it cannot, the end of the step may do.

    def _end_step(self) -> None:
        run, step = self._run, self._step
        self._has_updated = self._is_midpoint_shared = self._has_passed_midpoint = False
        self._maybe_stale = list(self._prepared.optimizers)
        if self._may_keep_gradients():
            return
        own = self._capture()
        self._warn_of(own["problem"])
        self._commits.share(own)
        self._commits.commit(step, self._large_values(), self._metrics, is_last=True)
        if self._shares_before_update and self._is_audited():
            self._shares_before_update = not any(run.gather(self._update_changes_record))
        if step <= self._first_step + 2 or step % _LOG_EVERY == 0:
            run.mark_trained()
            run.log(step, {})
        is_due = self._bad_steps.take_save_request()
        if (is_stopping := run.should_stop()) or is_due or self._schedule.is_due(step):
            self._warn_of(problem := self._save(own))
            if is_stopping and problem:
                run.warn(f"step {step} is not saved: {problem}")
                raise Stop

    def _may_keep_gradients(self) -> bool:
        """After the first update, only the next step can show whether it clears them first."""
        if self._keeps_gradients is not None:
            return False
        prepared = self._prepared
        return any(self._run.gather(any(map(prepared.has_gradients, prepared.optimizers))))

    def _warn_of(self, problem: str | None) -> None:
        if problem and not self._has_warned:
            self._has_warned = True
            self._run.warn(
                f"--attach cannot resume this training from step {self._step}: {problem}. While"
                " that lasts, nothing is saved, not even at a stop. An object can be given to"
                " accelerator.register_for_checkpointing."
            )

    def _save_end(self) -> None:
        self.is_recorded = self._step == self._saved_step and self._is_step_saved
        if self.is_recorded:
            return
        self._run.mark_trained()
        self._bad_steps.guard.examine_weights(self._step)  # Also if they cannot be saved.
        problem: str | None = "its loop has a `return` or an `else`"
        if self._loops[0].capture_end():
            problem = self._save(self._capture())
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
        own = (
            self._prepared.capture_own()
            | self._bad_steps.guard.capture()
            | {
                "problem": next(filter(None, problems), None),
                "origin": self._origin,
                "began_at": self._began_at,
                "workers": self._run.world_size,
                "batch": self._resizing.record(),
                "keeps_gradients": self._keeps_gradients,
                "depth": len(self._loops),
            }
        )
        for depth, running in enumerate(self._loops):  # Apart, since only changes are sent.
            own |= {f"entry {depth}": running.entry, f"turn {depth}": running.turn}
        return own

    def _large_values(self) -> Check:
        checks = [each.variables.check_large_values for each in self._loops]
        return lambda: next(filter(None, (check() for check in checks)), None)

    def _save(self, own: Record) -> str | None:
        """Returns why it has not saved. At a stop, it raises ``Stop`` if it has."""
        self._bad_steps.guard.examine_weights(self._step)
        problem = self._commits.save(self._step, own, self._large_values(), self._metrics)
        if problem is None:
            self._saved_step, self._is_step_saved = self._step, True
        self._schedule.note_save(self._step)
        return problem

    def _load(self, resume: Resume, innermost: RunningLoop, turn: Record) -> None:
        if "midpoint" in turn:
            if innermost.loop.live_at_midpoint is None:
                raise self._lost_way()
            self._sought = turn
        self._has_updated = "midpoint" in turn or ("ending" in turn and len(self._loops) > 1)
        self._resume, self._is_step_saved = None, not self._has_updated
        self._keeps_gradients = resume.own["keeps_gradients"]
        # FSDP steps an optimizer that has no state yet, to make room for it.
        self._bad_steps.is_paused = True
        resume.load()
        self._bad_steps.is_paused = False
        self._bad_steps.guard.restore(resume.own)
        self._prepared.restore_own(resume.first, resume.own)
        self._resizing.after_load()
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
