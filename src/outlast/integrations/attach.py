"""``--attach``: gives the script's trainers their callbacks. Without it, says what it would give.

A worker calls each ``to_`` function once, when the framework's module has been imported. A callback
is added as its training begins, because until then the script may add its own.
"""

import ast
import functools
import sys
from types import CodeType, ModuleType
from typing import Any

from outlast import integrations
from outlast.integrations.accelerate import hook
from outlast.integrations.accelerate.source import loops
from outlast.protocol.messages import Warn
from outlast.worker import link

_is_used = False
_loops = hook.ScriptLoops()


def to_transformers(module: ModuleType, *, attach: bool) -> None:
    trainer_class = module.Trainer
    initialize, train = trainer_class.__init__, trainer_class.train

    @functools.wraps(initialize)
    def initialize_and_attach(trainer: Any, *arguments: Any, **options: Any) -> None:
        initialize(trainer, *arguments, **options)
        if link.attach() is not None:
            _add_callback_at_train(trainer)

    @functools.wraps(train)
    def advise_and_train(*arguments: Any, **options: Any) -> Any:
        _advise("a Hugging Face Trainer")
        return train(*arguments, **options)

    if attach:
        trainer_class.__init__ = initialize_and_attach
    else:
        trainer_class.train = advise_and_train


def to_lightning(module: ModuleType, *, attach: bool) -> None:
    fit = module.Trainer.fit

    @functools.wraps(fit)
    def attach_and_fit(trainer: Any, *arguments: Any, **options: Any) -> Any:
        if not attach:
            _advise("a Lightning Trainer")
        elif link.attach() is not None:
            _note_use()
            callbacks, kind = trainer.callbacks, integrations.LightningCallback
            if not any(isinstance(callback, kind) for callback in callbacks):
                # Lightning keeps the callbacks that save last.
                saving = sum(isinstance(callback, module.Checkpoint) for callback in callbacks)
                callbacks.insert(len(callbacks) - saving, kind())
        return fit(trainer, *arguments, **options)

    module.Trainer.fit = attach_and_fit


def to_accelerate(module: ModuleType, *, attach: bool) -> None:
    if attach:
        _loops.wrap(module.Accelerator)
        return
    backward = module.Accelerator.backward

    @functools.wraps(backward)
    def advise_once(*arguments: Any, **options: Any) -> Any:
        if module.Accelerator.backward is advise_once:
            module.Accelerator.backward = backward
            if not hook.is_inside_trainer():
                _advise("an Accelerator")
        return backward(*arguments, **options)

    module.Accelerator.backward = advise_once


def compile_script(source: bytes, path: str, main: ModuleType) -> CodeType:
    """Compiles the script with hooks around its loops that train on an Accelerator."""
    tree = ast.parse(source, path)
    if found := loops.add_hooks(tree):
        _loops.loops, vars(main)[loops.HOOK] = found, _loops
    return compile(tree, path, "exec", dont_inherit=True)


def warn_if_unused() -> None:
    if not (_is_used or _loops.is_used):
        _warn(
            "--attach had no effect: this script has not trained with a Hugging Face Trainer, a"
            " Lightning Trainer or an Accelerator"
        )


def _add_callback_at_train(trainer: Any) -> None:
    """Wraps the instance's ``train``, so that it comes before a subclass's own."""
    from outlast.integrations.hugging_face import search

    search.make_repeatable(trainer)  # A search chooses its first trial before it trains.
    train = trainer.train

    @functools.wraps(train)
    def attach_and_train(*arguments: Any, **options: Any) -> Any:
        nonlocal train
        _note_use()
        kind = integrations.HuggingFaceCallback
        if not any(isinstance(each, kind) for each in trainer.callback_handler.callbacks):
            # The callback wraps whatever ``train`` it finds. That must be the one inside this
            # function, since this function, and any wrapper of the script's, is running already.
            outermost, trainer.train = trainer.train, train
            trainer.add_callback(kind(trainer))
            train, trainer.train = trainer.train, outermost
        return train(*arguments, **options)

    trainer.train = attach_and_train


def _note_use() -> None:
    global _is_used
    _is_used = True


def _advise(trainer: str) -> None:
    """Says nothing to a script that uses Outlast already."""
    if sys.modules.keys().isdisjoint(("outlast.train", "outlast.worker.elastic")):
        _warn(
            f"this script trains with {trainer}. With --attach, and no change to the script, it"
            " would resume by itself, save at a stop, and lose at most one step to a failure."
        )


def _warn(text: str) -> None:
    if (agent := link.attach()) is not None:
        agent.send(Warn(text))
