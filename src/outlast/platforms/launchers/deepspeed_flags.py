"""The flags of ``deepspeed``. Its own ``--launcher`` has the same name as Outlast's."""

from outlast.platforms import flags
from outlast.platforms.flags import NO_EFFECT, Flag

REFUSED = "refused"


def _slots_by_host(text: str) -> dict[str, list[int]]:
    """A host with no slots stands for all of its slots."""
    chosen: dict[str, list[int]] = {}
    for item in text.split("@") if text else ():
        host, colon, slots = item.partition(":")
        try:
            numbers = [flags.integer(0)(slot) for slot in slots.split(",")] if colon else []
            host = flags.name(host.strip())
        except ValueError:
            raise ValueError("of the form HOST@HOST:SLOT,SLOT") from None
        chosen[host] = sorted({*chosen.get(host, []), *numbers})
    return chosen


_count = flags.integer(-1, flags.MAX_WORKERS)
FLAGS = [
    Flag("--hostfile", str, "lines of HOST slots=N", "/job/hostfile", "FILE", ("-H",)),
    Flag("--include", _slots_by_host, "only these", "", "HOST:0,1@...", ("-i",)),
    Flag("--exclude", _slots_by_host, "all but these", "", "HOST:0,1@...", ("-e",)),
    Flag("--num_nodes", flags.integer(-1), "only the first N hosts", metavar="N"),
    Flag("--num_gpus", _count, "N slots on each", metavar="N", aliases=("--num_accelerators",)),
    Flag("--master_addr", str, "node 0's address (default: the first host)", metavar="HOST"),
    Flag("--master_port", flags.integer(0, 65535), "its port (default: 29500)", metavar="PORT"),
    Flag("--node_rank", flags.integer(-1), "default: this machine's place", metavar="N"),
    Flag("--no_ssh", None, "each node runs this command, as it must under Outlast"),
    Flag("--force_multi", None, "read .deepspeed_env on one node too"),
    Flag("--module", None, "SCRIPT is a module, as for python -m"),
    Flag("--no_python", None, "SCRIPT is a program"),
    Flag("--no_local_rank", None, "do not pass --local_rank to the script"),
    Flag("--enable_each_rank_log", str, "send each rank's output to a file here", metavar="DIR"),
    Flag("--launcher_args", str, NO_EFFECT, metavar="TEXT"),
    Flag("--no_ssh_check", None, NO_EFFECT),
    Flag("--ssh_port", str, NO_EFFECT, metavar="PORT"),
    Flag("--save_pid", None, NO_EFFECT),
    Flag("--bind_cores_to_rank", None, NO_EFFECT),
    Flag("--bind_core_list", str, NO_EFFECT, metavar="CORES"),
    Flag("--log_level", str, NO_EFFECT, metavar="LEVEL"),
    Flag("--quiet", None, NO_EFFECT, aliases=("-q",)),
    Flag("--autotuning", str, REFUSED, metavar="MODE"),
    Flag("--elastic_training", None, REFUSED),
    Flag("--min_elastic_nodes", str, REFUSED, metavar="N"),
    Flag("--max_elastic_nodes", str, REFUSED, metavar="N"),
    Flag("--venv_script", str, REFUSED, metavar="FILE"),
]
