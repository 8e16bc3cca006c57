"""The callback for the Hugging Face ``Trainer``."""

import functools
import sys
import traceback
from typing import Any

from transformers import Trainer, TrainerCallback

from outlast.errors import UsageError
from outlast.integrations import run
from outlast.integrations.hugging_face import search
from outlast.integrations.hugging_face.training import Training
from outlast.system.requirements import require_supported
from outlast.worker.guard.options import Guard, checked
from outlast.worker.heartbeat import heartbeat


class HuggingFaceCallback(TrainerCallback):  # type: ignore[misc]
    """Makes ``trainer.train()`` resume the run, recover in one step, and save at a stop.

    Pass it in ``Trainer(callbacks=[...])``. For ``trainer.add_callback``, give it the ``trainer``.
    A training that the script has ended early stays ended, unless ``resume_after_early_stop``.
    ``guard`` says what a bad step gets. Outside an Outlast run it does nothing.
    """

    def __init__(
        self,
        trainer: Trainer | None = None,
        *,
        guard: Guard | None = None,
        resume_after_early_stop: bool = False,
    ) -> None:
        if trainer is not None and not isinstance(trainer, Trainer):
            raise UsageError(f"trainer must be a Trainer, and is a {type(trainer).__name__}")
        self._guard = None if guard is None else checked(guard)
        self._resume_after_early_stop = resume_after_early_stop
        self._is_training = False
        if trainer is not None:
            self._attach(trainer)

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Finds the Trainer on the stack, to wrap its ``train``.

        No hook is given the Trainer, and none is called early enough in ``train`` to resume.
        """
        for frame, _line in traceback.walk_stack(sys._getframe()):
            if isinstance(trainer := frame.f_locals.get("self"), Trainer):
                self._attach(trainer)
                return

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_training and run.is_attached():
            raise UsageError(
                "HuggingFaceCallback has no access to its Trainer, so it cannot resume. Pass it in"
                " Trainer(callbacks=[...]), or use"
                " trainer.add_callback(HuggingFaceCallback(trainer))."
            )

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heartbeat()

    on_substep_end = on_prediction_step

    def _attach(self, trainer: Trainer) -> None:
        if not run.is_attached():
            return
        require_supported("HuggingFaceCallback", "torch", "transformers", "accelerate")
        search.make_repeatable(trainer)
        train = trainer.train

        @functools.wraps(train)
        def train_in_run(resume_from_checkpoint: Any = None, *rest: Any, **options: Any) -> Any:
            training = Training(
                trainer, self._guard, resume_after_early_stop=self._resume_after_early_stop
            )
            self._is_training = True
            try:
                return training.train(
                    lambda checkpoint: train(checkpoint, *rest, **options), resume_from_checkpoint
                )
            finally:
                self._is_training = False

        trainer.train = train_in_run
