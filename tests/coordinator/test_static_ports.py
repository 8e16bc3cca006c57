"""Who gets --master-port when nodes with fixed ranks share a host."""

import signal

from support.runs import free_port

SERVES_THE_STORE = """
    import os, socket, kit
    if os.environ["RANK"] == "0":
        store = socket.create_server(("", int(os.environ["MASTER_PORT"])))
        kit.note("serving", port=store.getsockname()[1])
    kit.wait_for("end")
"""


def test_a_node_that_takes_over_leaves_the_port_to_rank_0(lab):
    port, script = free_port(), lab.script(SERVES_THE_STORE)
    flags = ["--nnodes", 2, "--master-port", port, "--max-restarts", 1, "--failure-grace", 0]
    first, second = (lab.start(*flags, "--node-rank", rank, script) for rank in (0, 1))
    lab.wait_for_notes("serving")
    first.signal(signal.SIGKILL)
    first.exits(-9)
    second.wait_for("has taken over")
    again = lab.start(*flags, "--node-rank", 0, script)
    assert [note["port"] for note in lab.wait_for_notes("serving", 2)] == [port, port]
    lab.allow("end")
    again.exits()
    second.exits()
