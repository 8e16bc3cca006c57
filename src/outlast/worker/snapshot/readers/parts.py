"""The parts of a saved state. Each is served by one rank, which alone has read its layout."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from outlast.checkpoints import assembly
from outlast.checkpoints.shards import Contents, Field, Layout
from outlast.worker.snapshot.peer_transfer import Exchange
from outlast.worker.snapshot.readers.directory import Directory
from outlast.worker.snapshot.readers.questions import ask

# A part. With fields, it does not ask for that part, but adds to its ZeRO optimizers.
_Question = tuple[int, dict[str, Field]]


class Head(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """All that every rank learns of a part."""

    step: int
    rank: int
    stage: int
    has_shared: bool
    has_own: bool

    @classmethod
    def of(cls, contents: Contents) -> "Head":
        shared, own = bool(contents.shared), bool(contents.own)
        return cls(contents.step, contents.rank, contents.stage, shared, own)


class Parts:
    """All ranks make the same calls."""

    def __init__(
        self, exchange: Exchange, servers: Sequence[int], at_hand: Mapping[int, Layout]
    ) -> None:
        """``at_hand`` has the parts that this rank serves, and any others that it can read itself.

        Nodes that lose their coordinator each stage the whole state, under headers of their own.
        So what is at hand counts before what its server says.
        """
        self.exchange, self._servers, self._at_hand = exchange, servers, at_hand
        self.served = {p: each for p, each in at_hand.items() if servers[p] == exchange.rank}
        ours = [(part, Head.of(layout.contents)) for part, layout in self.served.items()]
        gathered = exchange.gather_values(ours, list[tuple[int, Head]])
        heads = dict(pair for each in gathered for pair in each)
        self.is_whole = len(heads) == len(servers)
        heads |= {part: Head.of(layout.contents) for part, layout in at_hand.items()}
        self.heads = [heads[part] for part in sorted(heads)]
        self.directory = Directory(exchange, self.served, at_hand)

    def of_stage(self, stage: int) -> list[int]:
        """The first of them has the stage's shared fields."""
        parts = [part for part, head in enumerate(self.heads) if head.stage == stage]
        return sorted(parts, key=lambda part: not self.heads[part].has_shared)

    def contents(self, parts: Sequence[int]) -> list[Contents]:
        """In a stage's first part, a ZeRO optimizer has the state of all the stage's ranks."""
        usable = {p: each.contents for p, each in self._at_hand.items() if not _zero(each)}
        wanted = [part for part in parts if part not in usable]
        questions: list[_Question] = [(part, {}) for part in wanted]
        for part, layout in self.served.items():
            if (zero := _zero(layout)) and (
                first := self.of_stage(layout.contents.stage)[0]
            ) != part:
                questions.append((first, zero))
        addressed = [(self._servers[each[0]], each) for each in questions]
        answers = ask(self.exchange, addressed, self._answer, (_Question, Contents | None))
        usable |= {part: each for part, each in zip(wanted, answers, strict=False) if each}
        return [usable[part] for part in parts]

    def _answer(self, asked: list[tuple[_Question, list[int]]]) -> list[Contents | None]:
        added: dict[tuple[int, str], list[Field]] = defaultdict(list)
        for (part, fields), _ in asked:
            for name, item in fields.items():
                added[part, name].append(item)

        def merged(part: int) -> Contents:
            contents = self.served[part].contents
            own = {
                name: assembly.merge_zero([item, *more])
                for name, item in contents.own.items()
                if (more := added.get((part, name)))
            }
            return msgspec.structs.replace(contents, own=contents.own | own, full_shapes={})

        return [None if fields else merged(part) for (part, fields), _ in asked]


def _zero(layout: Layout) -> dict[str, Field]:
    """Its ZeRO optimizers, without their groups, which list all parameters on every rank."""
    return {
        name: Field(item.kind, {"dict": [pair for pair in item.tree["dict"] if pair[0] == "state"]})
        for name, item in layout.contents.own.items()
        if item.resize == "merge"
    }
