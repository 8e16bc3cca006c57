"""Loads a state from peers, from a snapshot in the agents' memory, or from a checkpoint.

``core/snapshots/restore_sources.py`` chooses which.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence

import msgspec
import torch

from outlast.checkpoints import shards, stages
from outlast.checkpoints.checksummed import FORMAT_VERSION
from outlast.checkpoints.shards import Contents, Field, Layout, Piece
from outlast.errors import CheckpointError, StateError, UnfitSize
from outlast.protocol.messages import FromMemory, FromPeers, FromStorage, RestoreSource, Warn
from outlast.storage.factory import open_storage
from outlast.wording import count
from outlast.worker.checks import changed_settings
from outlast.worker.client import AgentClient
from outlast.worker.fields import kinds
from outlast.worker.pytorch import meshes, tensors
from outlast.worker.snapshot import load_plan
from outlast.worker.snapshot.load_plan import Fetch, Index, LoadPlan, ReadItem, TileIndex
from outlast.worker.snapshot.peer_transfer import Exchange, Move
from outlast.worker.snapshot.readers.memory import MemoryReader
from outlast.worker.snapshot.readers.parts import Head, Parts
from outlast.worker.snapshot.readers.stored import StoredReader
from outlast.worker.state import initial, partition, per_rank, placement
from outlast.worker.state.flat_state import GRADIENTS
from outlast.worker.state.flattening import flatten
from outlast.worker.state.load_state import arrange, assign, check_fields, follow_weights
from outlast.worker.state.partition import Place
from outlast.worker.state.state_fields import InitialDigest, StateFields

_LACKS_PARAMETERS = (
    "{what} lacks the parameters that {name} trains outside any module. Those that are copies of"
    " the model's weights are made from them again, and any others are as the script built them"
)


class _PeerManifest(msgspec.Struct):
    contents: Contents
    pieces: list[Piece]
    replicated: set[str]


class Restorer:
    """Serves one restore of a ``State``.

    Every rank of the default process group runs one at the same time.
    """

    def __init__(
        self,
        state_fields: StateFields,
        client: AgentClient,
        step: int,
        before_write: Callable[[], None] = lambda: None,
    ) -> None:
        """``before_write`` is called before any tensor of the state is overwritten."""
        self._state_fields = state_fields
        self._step = step
        self._send = client.send
        self._run_dir = client.agent.run_dir
        self._before_write = before_write
        self._exchange = Exchange(lambda: client.broken)
        self._rank, self._world_size = self._exchange.rank, self._exchange.world_size
        with _gc_paused():
            self._live = flatten(state_fields, step, self._rank)  # Refuses what cannot be saved.
        self._optimized: dict[str, torch.Tensor] = {}  # Parameters, by the name of their state.

    def restore(
        self,
        source: RestoreSource,
        buffers: dict[int, str],
        seed: int = 0,
        *,
        pristine: bool = False,
        trial: initial.Trial,
    ) -> int:
        """Loads the state and returns its seed, which is ``seed`` if this rank is the source.

        ``buffers`` are the parts of a snapshot that this rank's agent holds. ``pristine`` says that
        the state is still as the script built it. ``trial`` decides whose first weights it gets.
        """
        with _gc_paused():
            match source:
                case FromPeers(initial=True) if self._world_size > 1:
                    return self._from_script(source, seed, trial, pristine=pristine)
                case FromPeers():
                    return self._from_peers(source, seed)
                case FromMemory():
                    return self._from_memory(source, buffers)
                case FromStorage():
                    return self._from_storage(source)

    def await_all(self) -> None:
        """Waits for all ranks, so that none starts a step while another's restore can fail."""
        self._exchange.barrier()

    def _from_script(
        self, source: FromPeers, seed: int, trial: initial.Trial, *, pristine: bool
    ) -> int:
        """Compares what each rank's script has built, and then has each stage agree on it."""
        state_fields = self._state_fields
        if pristine:
            state_fields.initial_digests = initial.initial_digests(self._live)
        by_rank = self._exchange.gather_values(
            state_fields.initial_digests, dict[str, InitialDigest]
        )
        state_fields.differing, state_fields.unlike = {}, set()
        places = self._exchange.gather_values(placement.place_of(state_fields, self._live), Place)
        groups = trial.begin(places, by_rank)
        if trial.pending and state_fields.as_built is None:
            state_fields.as_built = flatten(state_fields, 0, self._rank)
            state_fields.as_built.copy(set(state_fields.as_built.tensors), None)
        self._divide(places, staged=len(groups) > 1)
        peers = groups[state_fields.partition.stage]
        ours = [by_rank[rank] for rank in peers]
        if kept := initial.compare(state_fields, self._live, ours, trial.keep):
            self._send(Warn(per_rank.differing_warning(kept)))
        self._live = flatten(state_fields, self._step, self._rank)
        self._copy_shards_to_replicas()
        if len(groups) == 1:
            return self._from_peers(source, seed)
        seed = self._exchange.gather_values(seed, int)[0]
        for peers in (each for each in groups if len(each) > 1):
            self._from_peers(FromPeers(peers[:1]), seed, peers)
        return seed

    def _divide(self, places: list[Place], *, staged: bool) -> None:
        self._state_fields.partition = partition.divide(places, self._rank, staged=staged)

    def _copy_shards_to_replicas(self) -> None:
        """Like DDP's, the replicas of a shard need no seed."""
        live = self._live
        own = per_rank.own_fields(self._state_fields, live)
        names = sorted(name for name in live.sharded if live.field_of[name] not in own)
        for tensor in meshes.one_of_each_sharding(live.tensors[name] for name in names):
            source, *others = meshes.holders(tensor)
            targets = frozenset(others)
            alike = [
                n for n in names if meshes.sharding(live.tensors[n]) == meshes.sharding(tensor)
            ]
            pieces = {name: tensors.local(live.tensors[name]) for name in alike if targets}
            data = {name: tensors.as_bytes(shard) for name, shard in pieces.items()}
            moves = [Move(name, len(each), source, targets) for name, each in data.items()]
            self._exchange.move(moves, data.__getitem__)
            for name, shard in pieces.items():
                if not shard.is_contiguous():
                    shard.copy_(data[name].view(shard.dtype).view(shard.shape))

    def _from_peers(self, source: FromPeers, seed: int, among: Sequence[int] = ()) -> int:
        """Passes the state on to all ranks, or to those in ``among``. All ranks call it."""
        exchange, live, holders = self._exchange, self._live, source.holders
        leader, encoded = holders[0], None
        own = per_rank.own_fields(self._state_fields, live)
        if exchange.rank == leader:
            shared = {name: item for name, item in live.shared.items() if name not in own}
            names = [
                n for n in live.tensors if live.field_of[n] in shared and n not in live.sharded
            ]
            contents = Contents(FORMAT_VERSION, live.step, seed, leader, shared)
            pieces = [tensors.piece_of(name, live.tensors[name]) for name in names]
            encoded = msgspec.msgpack.encode(_PeerManifest(contents, pieces, live.replicated))
        encoded = exchange.broadcast(encoded, leader)
        if among and exchange.rank not in among:
            return seed
        manifest = msgspec.msgpack.decode(encoded, type=_PeerManifest)
        everyone = frozenset(among or range(exchange.world_size))
        lacking = everyone.difference(holders)
        sizes = {p.name: p.size_bytes for p in manifest.pieces if p.name in manifest.replicated}
        shares = shards.share_out(sizes, len(holders))
        moves = [
            Move(p.name, p.size_bytes, holders[shares[p.name]], lacking)
            if p.name in shares
            else Move(p.name, p.size_bytes, leader, everyone)
            for p in manifest.pieces
        ]

        def fetch(reads: list[ReadItem]) -> None:
            by_name = {read.piece.name: read for read in reads}
            exchange.move(
                moves,
                lambda name: (
                    by_name[name].buffer(on_host=False)
                    if name in by_name
                    else tensors.as_bytes(live.tensors[name])
                ),
            )
            for read in reads:
                read.finish()

        if exchange.rank == leader:
            fetch([])
            return seed
        holder = exchange.rank in holders
        kept = live.sharded | (manifest.replicated if holder else set())
        have = {name: live.tensors[name].detach() for name in kept & live.tensors.keys()}
        layout = Layout(manifest.contents, [(piece, 0) for piece in manifest.pieces], 0)
        what = f"the State of rank {leader}"
        index, saved = TileIndex([layout]), manifest.contents.shared
        self._load(index, saved, fetch, what, have, from_peers=True, keeps_weights=holder)
        return manifest.contents.seed

    def _from_memory(self, source: FromMemory, paths: dict[int, str]) -> int:
        reader = MemoryReader.of_snapshot(self._exchange, source, paths)
        return self._from_parts(reader.parts, reader.fetch, "the snapshot")

    def _from_storage(self, source: FromStorage) -> int:
        storage = open_storage(self._run_dir)
        reader = StoredReader(self._exchange, storage, source.folder)
        where = storage.locate(source.folder)
        if any(head.step != self._step for head in reader.parts.heads):
            raise CheckpointError(f"{where}/ does not hold step {self._step}")
        seed = self._from_parts(reader.parts, reader.fetch, f"the checkpoint {where}")
        if self._rank == 0 and (changes := changed_settings.changes(self._state_fields)):
            self._send(Warn(changes))
        return seed

    def _from_parts(self, parts: Parts, fetch: Fetch, what: str) -> int:
        state_fields, heads = self._state_fields, parts.heads
        self._divide_as_saved(heads, what)
        ours = parts.of_stage(state_fields.partition.stage)
        with _fitting(what):
            first, own = per_rank.select(
                state_fields,
                [heads[part].rank for part in ours],
                lambda positions: parts.contents([ours[at] for at in positions]),
                self._rank,
                self._world_size,
                len(heads),
            )
        saved_by = 0 if GRADIENTS in first.shared else len(ours)
        self._load(parts.directory, first.shared | own, fetch, what, {}, saved_by=saved_by)
        for name, item in own.items():
            if item.resize == "keep":
                state_fields.per_rank.add(name)
            elif item.resize in ("refuse", "shards", "first") and name not in state_fields.per_rank:
                state_fields.differing |= {name: item.resize}
            if item.resize == "first" and self._world_size != len(heads):
                self._send(Warn(f"on another number of workers, all have rank 0's {name}"))
        return first.seed

    def _load(
        self,
        index: Index,
        saved: dict[str, Field],
        fetch: Fetch,
        what: str,
        have: dict[str, torch.Tensor],
        *,
        from_peers: bool = False,
        keeps_weights: bool = False,
        saved_by: int = 0,
    ) -> None:
        """``saved_by`` is the number of ranks that have each saved their own gradients."""
        state_fields = self._state_fields
        with _fitting(what):
            live = self._live = arrange(state_fields, saved, self._live)
            self._optimized = {
                f"{name}.state.{index}": parameter
                for name, value in state_fields.values.items()
                if kinds.kind_of(value) == "optimizer"
                for index, parameter in enumerate(kinds.parameters(value, "optimizer"))
            }
            place = load_plan.new_tensor if keeps_weights else self._place
            plan = LoadPlan(index, place, have)
            values = plan.decode(saved)
            kept = per_rank.own_fields(state_fields, live) if from_peers else {}
            for name, item in live.shared.items():
                if name not in saved and name not in kept and item.kind != "value":
                    raise StateError(f"it has no field {name!r}")
            check_fields(state_fields, saved, values)
        if not keeps_weights:
            self._before_write()
        with torch.no_grad():
            fetch(plan.reads)
        if not from_peers:
            self._forget_later_state(saved)
        peers = state_fields.partition.peers or range(self._world_size)
        position = peers.index(self._rank)
        share = per_rank.gradient_share(position, len(peers), saved_by) if saved_by else 1
        assign(state_fields, saved, values, live, share)
        for name in follow_weights(state_fields, saved, live):
            self._send(Warn(_LACKS_PARAMETERS.format(what=what, name=name)))

    def _divide_as_saved(self, heads: list[Head], what: str) -> None:
        state_fields, saved = self._state_fields, 1 + max(head.stage for head in heads)
        place = placement.place_of(state_fields, self._live)
        place = msgspec.structs.replace(place, irreplaceable=any(head.has_own for head in heads))
        self._divide(self._exchange.gather_values(place, Place), staged=saved > 1)
        if (found := state_fields.partition.stages) != saved:
            raise UnfitSize(
                f"{what} has {saved} stages, or ranks with parts of their own, and on"
                f" {count(self._world_size, 'worker')} this script makes {found}. Resume on"
                f" {1 + max(head.rank for head in heads)}"
            )

    def _forget_later_state(self, saved: dict[str, Field]) -> None:
        """Drops what a survivor has added since the save, which a new process would not have."""
        state_fields, first = self._state_fields, self._state_fields.initial_per_rank
        assert first is not None
        state_fields.differing = {}
        for name in state_fields.values.keys() - saved.keys() - state_fields.declared.keys():
            del state_fields.values[name]
        unsaved = {name: item for name, item in first.own.items() if name not in saved}
        assign(state_fields, unsaved, first.values(unsaved), self._live)

    def _place(self, piece: Piece, device: str) -> torch.Tensor:
        """Picks the tensor to load into: the live one where possible, to avoid a second copy."""
        live, dtype = self._live, tensors.DTYPES[piece.dtype]
        name = per_rank.plain_name(piece.name, live)
        tensor = live.tensors.get(name)
        if name.startswith(GRADIENTS):
            tensor = live.tensors.get(name.removeprefix(f"{GRADIENTS}."))
        # A new optimizer has no state yet, so use its parameter as the template.
        elif tensor is None:
            tensor = self._optimized.get(name.rpartition(".")[0])
        is_own = name != stages.plain_name(piece.name)
        if (
            tensor is None
            or piece.full_shape != (tensors.local(tensor) if is_own else tensor).shape
        ):
            return load_plan.new_tensor(piece, device)
        if tensor.dtype == dtype and (name in live.weights or name in live.owned):
            return tensor.detach()
        if not piece.full_shape:
            return load_plan.new_tensor(piece, device)
        return torch.empty_like(tensor.detach(), dtype=dtype)


@contextlib.contextmanager
def _fitting(what: str) -> Iterator[None]:
    try:
        yield
    except StateError as error:
        raise StateError(f"{what} does not fit this State: {error}") from None


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """A restore makes many objects for each tensor and no cycles, so collecting is wasted time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
