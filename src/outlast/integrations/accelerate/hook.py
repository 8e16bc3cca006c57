"""What the script's loops call, and the wrappers of ``Accelerator``'s methods.

Until an Accelerator has an optimizer, the loops run as they were written, and nothing is imported.
"""

import contextlib
import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import TYPE_CHECKING, Any

from outlast.integrations.accelerate.source.loops import Loop, NextPiece
from outlast.protocol.messages import Warn
from outlast.system.requirements import require_supported
from outlast.worker import link

if TYPE_CHECKING:
    from outlast.integrations.accelerate.training import Training

_NO_LOOP = (
    "accelerator.backward is not called from a for or while loop in the script's own file, or the"
    " optimizer was not prepared before that loop"
)


class ScriptLoops:
    no_context = contextlib.nullcontext()
    NextPiece = NextPiece

    def __init__(self) -> None:
        self.loops: list[Loop] = []
        self.is_used = False
        self._accelerators: list[weakref.ref[Any]] = []
        self._loaded: weakref.WeakSet[Any] = weakref.WeakSet()
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # Accelerate forgets them.
        self._training: Training | None = None
        self._obstacle = ""
        self._may_begin = True
        self._has_warned = False

    def wrap(self, accelerator_class: Any) -> None:
        def before(name: str, call: Callable[..., None]) -> None:
            method = getattr(accelerator_class, name)

            @functools.wraps(method)
            def wrapper(accelerator: Any, *arguments: Any, **options: Any) -> Any:
                if link.attach() is not None:
                    call(accelerator, *arguments, **options)
                return method(accelerator, *arguments, **options)

            setattr(accelerator_class, name, wrapper)

        prepare_model, backward = accelerator_class.prepare_model, accelerator_class.backward

        @functools.wraps(prepare_model)
        def prepare_and_note(*arguments: Any, **options: Any) -> Any:
            self._wrappers.add(wrapper := prepare_model(*arguments, **options))
            return wrapper

        @functools.wraps(backward)
        def watched_backward(accelerator: Any, loss: Any, **options: Any) -> Any:
            call = functools.partial(backward, accelerator, **options)
            if self._training is not None and self._training.accelerator is accelerator:
                return self._training.backward(call, loss)
            self._warn_if_unserved(accelerator)
            return call(loss)

        accelerator_class.prepare_model = prepare_and_note
        accelerator_class.backward = watched_backward
        before("__init__", self._on_new)
        before("load_state", self._on_load)
        before("accumulate", self._on_accumulate)
        before("save_state", self._on_save)
        before("log", self._on_log)

    @contextlib.contextmanager
    def loop(self, number: int) -> Iterator[None]:
        if not _is_worker():
            yield
            return
        loop, frame = self.loops[number], sys._getframe(2)
        with contextlib.ExitStack() as stack:
            if self._training is None and (accelerator := self._choose()) is not None:
                stack.enter_context(self._train(accelerator))
            if self._training is not None:
                stack.enter_context(self._training.loop(loop, frame))
            yield

    def turns(self, iterable: Iterable[Any] = repeat(None)) -> Iterable[Any]:
        """A ``while`` loop gives no argument."""
        if _is_worker() and self._training is not None:
            return self._training.turns(iterable)
        return iterable

    @property
    def is_seeking(self) -> bool:
        """Whether a resume is on its way to a midpoint."""
        return self._training is not None and self._training.is_seeking

    def midpoint(self) -> None:
        if self._training is not None and _is_worker():
            self._training.midpoint(sys._getframe(1))

    @contextlib.contextmanager
    def _train(self, accelerator: Any) -> Iterator[None]:
        require_supported("--attach", "torch", "accelerate")
        from outlast.integrations.accelerate.training import Training

        self.is_used, self._may_begin = True, False
        self._obstacle = "an earlier training of the script's has ended without a checkpoint"
        training = Training(
            accelerator, list(self._wrappers), has_loaded_state=accelerator in self._loaded
        )
        self._training = training
        try:
            with training.running():
                yield
        finally:
            self._training = None
            if training.is_recorded:
                self._may_begin, self._obstacle = True, ""

    def _choose(self) -> Any:
        """The newest Accelerator that has an optimizer, if it can be served."""
        accelerators = filter(None, (reference() for reference in reversed(self._accelerators)))
        chosen = next((each for each in accelerators if each._optimizers), None)
        if chosen is None or not self._may_begin:
            return None
        kind = chosen.distributed_type.value
        if kind in ("FSDP", "DEEPSPEED"):
            return chosen
        splits_model = (
            getattr(getattr(chosen, "parallelism_config", None), "non_data_parallel_size", 1) > 1
        )
        if not (kind == "NO" or kind.startswith("MULTI_")) or splits_model:
            self._obstacle = f"its model is split, by other means than FSDP or DeepSpeed ({kind})"
            return None
        for optimizer in (wrapper.optimizer for wrapper in chosen._optimizers):
            is_sharded = hasattr(optimizer, "consolidate_state_dict")
            if is_sharded or not hasattr(optimizer, "_optimizer_step_pre_hooks"):
                self._obstacle = f"its {type(optimizer).__name__} is sharded, or takes no hooks"
                return None
        return chosen

    def _on_new(self, accelerator: Any, *_: Any, **__: Any) -> None:
        if not is_inside_trainer():
            self._accelerators.append(weakref.ref(accelerator))

    def _on_accumulate(self, accelerator: Any, *_: Any) -> None:
        if self._training is not None and self._training.accelerator is accelerator:
            self._training.begin_batch()

    def _warn_if_unserved(self, accelerator: Any) -> None:
        if not self._has_warned and weakref.ref(accelerator) in self._accelerators:
            self.is_used = self._has_warned = True
            agent = link.attach()
            assert agent is not None
            why = self._obstacle if self._training is None and self._obstacle else _NO_LOOP
            agent.send(Warn(f"--attach neither saves nor resumes this training: {why}"))

    def _on_load(self, accelerator: Any, *_: Any, **__: Any) -> None:
        if self._training is None:
            self._loaded.add(accelerator)

    def _on_save(self, accelerator: Any, *_: Any, **__: Any) -> None:
        if self._training is not None and self._training.accelerator is accelerator:
            self._training.before_own_save()

    def _on_log(self, accelerator: Any, values: Any, *_: Any, **__: Any) -> None:
        if self._training is not None and isinstance(values, dict):
            self._training.log(values)


def is_inside_trainer() -> bool:
    """The Hugging Face Trainer has an Accelerator of its own."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "transformers.trainer" for frame, _ in frames)


def _is_worker() -> bool:
    return link.attach() is not None and threading.current_thread() is threading.main_thread()
