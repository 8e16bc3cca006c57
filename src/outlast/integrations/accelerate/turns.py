"""One running loop of the script's: where it is, and how a resume gets back there."""

import contextlib
import inspect
from collections.abc import Container, Iterator
from types import FrameType
from typing import Any

from outlast.errors import UsageError
from outlast.integrations.accelerate.plain_data import Freezer, NotPlain, TooLarge, thaw
from outlast.integrations.accelerate.source.liveness import Names
from outlast.integrations.accelerate.source.loops import Loop
from outlast.integrations.accelerate.variables import LOADERS, Scope, Variables
from outlast.integrations.recovery import random_state, set_random_state
from outlast.worker.heartbeat import heartbeat

Record = dict[str, Any]  # Of types that ``torch.load`` takes with ``weights_only``.
END = object()
_REGISTERED_BYTES = 2**15
_CHANGE_BACK = "Change that back to resume, or choose another --run-dir."


class RunningLoop:
    """``entry`` records the state as the loop began, and ``turn`` as its present turn did.

    A resume restores the first before the loop's iterator is made, so that this shuffles as it did.
    It then takes the items of the turns that are done, and restores the second.
    """

    def __init__(
        self,
        loop: Loop,
        frame: FrameType,
        accelerator: Any,
        foreign: Container[int],
        outer: "RunningLoop | None",
    ) -> None:
        self.loop, self.frame, self._accelerator = loop, frame, accelerator
        self._loaders = list(accelerator._dataloaders)
        roots = {LOADERS: {"the prepared loaders": self._loaders}}
        self.variables: Variables = Variables(
            roots | self._scopes(loop.live_in_body, loop.shared_globals),
            foreign,
            outer.variables if outer else None,
        )
        self._loaders_under_way = len(accelerator.gradient_state.dataloader_references)
        self._count = 0
        self._is_exhausted = False
        # A prepared loader reads one batch ahead, so two fetches have a part in the batches to
        # come. These are the random states before those, by their turns.
        self._before_fetch: dict[int, Record] = {}
        self.entry: Record = {}
        self.turn: Record = {}
        self.problem: str | None = None
        self.has_run_inner_loop = False  # In this turn.

    def enter(self, saved_entry: Record | None) -> None:
        if saved_entry is not None:
            self._restore(saved_entry)
        self.entry = self._capture() | {"loop": self.loop.name}

    def enter_again(self) -> None:
        """Takes back what has been drawn since ``enter``."""
        self._restore(self.entry)

    def fetch(self, items: Iterator[Any]) -> Any:
        """Begins the next turn. Returns its item, or ``END``."""
        before = random_state()
        if (item := next(items, END)) is END:
            self._is_exhausted = True
            if "ending" in self.turn:  # It is restored, and ending the iterator has changed it.
                self._restore(self.turn)
            return END
        previous = self._before_fetch.get(self._count)
        self._count, self.has_run_inner_loop = self._count + 1, False
        self._before_fetch = {self._count - 1: previous} if previous else {}
        self._before_fetch[self._count] = before
        self.turn = self._capture() | self._place() | {"item": self._describe(item)}
        return item

    def capture_midpoint(self) -> None:
        """Makes ``turn`` the state at the loop's midpoint."""
        assert self.loop.live_at_midpoint is not None
        self.turn = self._capture(self.loop.live_at_midpoint) | self._place() | {"midpoint": True}

    def is_as_captured(self) -> bool:
        """Whether nothing has changed since ``capture_midpoint``."""
        before = self.turn
        self.capture_midpoint()
        return _comparable(before) == _comparable(self.turn)

    def capture_end(self) -> bool:
        """Makes ``turn`` the state after the loop. Returns whether that is possible."""
        if self.loop.live_after is None:
            return False
        ending = "exhausted" if self._is_exhausted else "break"
        self.turn = self._capture(self.loop.live_after) | self._place() | {"ending": ending}
        return True

    def loader(self) -> Any:
        """The prepared loader that the loop's iterator reads, if there is one."""
        state = self._accelerator.gradient_state
        is_own = len(state.dataloader_references) > self._loaders_under_way
        return state.active_dataloader if is_own else None

    def pass_over(self, items: Iterator[Any], saved: Record) -> Any:
        """Takes items up to the saved turn's, and returns that one. ``restore_turn`` follows."""
        self._count, self._before_fetch, item = saved["count"], saved["before_fetch"], END
        for number in range(1, 1 if saved.get("ending") == "break" else self._count + 1):
            if number in self._before_fetch:
                set_random_state(self._before_fetch[number])
            heartbeat()
            if (item := next(items, END)) is END:
                raise UsageError(
                    f"the run is in turn {self._count} of the loop at line {self.loop.line}, which"
                    f" now has only {number - 1}. {_CHANGE_BACK}"
                )
        if "item" in saved and saved["item"] != self._describe(item):
            raise UsageError(
                f"turn {self._count} of the loop at line {self.loop.line} had {saved['item']}, and"
                f" now has {self._describe(item)}. {_CHANGE_BACK}"
            )
        return item

    def restore_turn(self, saved: Record) -> None:
        # A sampler draws once more as it ends, and on other workers it is read further ahead.
        loader = self.loader() if "is_resized" in saved else None
        generator = getattr(loader, "synchronized_generator", None)
        state = None if generator is None else generator.get_state()
        self._restore(saved)
        if generator is not None:
            generator.set_state(state)
        self.turn = saved

    def _scopes(self, names: Names, shared_globals: Names = frozenset()) -> dict[str, Scope]:
        frame, code = self.frame, self.frame.f_code
        own = names & {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        if not code.co_flags & inspect.CO_OPTIMIZED:  # It is the module's code.
            own = frozenset()
        return {
            "<globals>": Scope(frame, names - own | shared_globals, is_global=True),
            f"{code.co_qualname}()": Scope(frame, own, is_global=False),
        }

    def _place(self) -> Record:
        return {"count": self._count, "before_fetch": self._before_fetch}

    def _describe(self, item: Any) -> str:
        """What must be the same in a resumed turn."""
        if type(item) is int:
            return f"the value {item}"
        with contextlib.suppress(TypeError):  # There is no loader, or it is a stream.
            return f"one of {len(self.loader())} batches"
        return "an item"

    def _capture(self, live: Names = frozenset()) -> Record:
        further = live - self.loop.live_in_body
        saved, self.problem = self.variables.capture(self._scopes(further) if further else None)
        started = [getattr(each, "_iterator", None) is not None for each in self._loaders]
        # ``save_state`` has these too. But it has only rank 0's, and it is loaded only in the
        # innermost loop, whereas the code before that may read them.
        registered = {}
        for index, each in enumerate(self._accelerator._custom_objects):
            with contextlib.suppress(NotPlain, TooLarge):
                state = each.state_dict()
                state = dict(state) if isinstance(state, dict) else state
                registered[index] = Freezer({}, ()).freeze(state, _REGISTERED_BYTES)
        return {
            "variables": saved,
            "random": random_state(),
            "started": started,
            "registered": registered,
        }

    def _restore(self, record: Record) -> None:
        # A loader with persistent processes draws their seed only in its first pass.
        for loader, had_started in zip(self._loaders, record["started"], strict=False):
            if had_started and loader._iterator is None and loader.persistent_workers:
                iter(loader.base_dataloader)
        for index, frozen in record["registered"].items():
            self._accelerator._custom_objects[index].load_state_dict(thaw(frozen))
        self.variables.restore(record["variables"])
        set_random_state(record["random"])


def _comparable(turn: Record) -> list[Any]:
    """As text, in which a NaN equals itself."""
    random = [
        each.tolist() if hasattr(each, "tolist") else each for each in turn["random"].values()
    ]
    return [repr(turn["variables"]), repr(turn["registered"]), random]
