"""Ranks, and the rendezvous store."""

from hypothesis import given
from hypothesis import strategies as st

from outlast.core.membership.store import RendezvousStore
from outlast.core.nodes import Node, Worker, assign_ranks
from outlast.protocol.agent_messages import Join
from outlast.protocol.messages import StoreCall


@given(st.lists(st.integers(0, 12), min_size=1, max_size=10))
def test_ranks_are_a_permutation_in_which_all_who_can_keep_theirs(ranks):
    node = Node("node", Join("host", "address", 1, 1), "address")
    workers = [Worker(str(i), node, i, rank, 0) for i, rank in enumerate(ranks)]
    ranked = assign_ranks(workers)
    assert set(ranked) == set(workers)
    assert all(ranked[rank].rank == rank for rank in ranks if rank < len(ranks))


def test_the_store_wakes_a_waiter_once_all_its_keys_are_set():
    store = RendezvousStore()

    def call(worker, operation, keys, *values):
        replies = store.handle(worker, StoreCall(0, 0, operation, keys, list(values)))
        return [(name, reply.values) for name, reply in replies]

    assert call("w", "get", ["a", "b"]) == []
    assert call("x", "set", ["a"], b"1") == []
    assert call("x", "add", ["b"], b"5") == [("x", [b"5"]), ("w", [b"1", b"5"])]
    assert call("x", "compare_set", ["a"], b"0", b"2") == [("x", [b"1"])]
    assert call("x", "compare_set", ["a"], b"1", b"2") == [("x", [b"2"])]
    assert call("x", "delete", ["a"]) == call("x", "count", []) == [("x", [b"1"])]
    assert call("x", "check", ["a", "b"]) == [("x", [b"0"])]
