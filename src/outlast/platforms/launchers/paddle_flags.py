"""The flags of ``paddle.distributed.launch``. As there, a variable overrides its flag."""

from outlast.platforms import flags
from outlast.platforms.flags import NO_EFFECT, Flag


def _master(text: str) -> tuple[bool, str, int | None]:
    """Whether it is etcd, its host and its port."""
    scheme, _, rest = text.rpartition("://")
    if scheme not in ("", "http", "etcd"):
        raise ValueError("IP:PORT or etcd://IP:PORT")
    return scheme == "etcd", *flags.endpoint(rest)


_FLAGS = [
    Flag("--master", _master, "where the nodes meet", metavar="[etcd://]IP:PORT"),
    Flag("--nnodes", flags.node_range, "how many nodes", "1", "N|MIN:MAX"),
    Flag("--rank", flags.integer(-1), "this node's rank, or -1 for any", "-1", "N"),
    Flag(
        "--nproc_per_node",
        flags.integer(1, flags.MAX_WORKERS),
        "default: one a device",
        metavar="N",
    ),
    Flag(
        "--devices",
        flags.list_of(lambda text: flags.name(text.strip())),
        "the devices to use",
        metavar="0,1,...",
        aliases=("--gpus", "--xpus", "--npus"),
    ),
    Flag(
        "--ips", flags.list_of(flags.host), "all nodes' addresses, in rank order", metavar="IP,..."
    ),
    Flag("--start_port", flags.integer(1, 65535), "with --ips: the first port", "6070", "PORT"),
    Flag("--host", flags.host, "this node's address", metavar="IP", variable="POD_IP"),
    Flag("--job_id", flags.name, "the job's id", "default", "ID"),
    Flag("--log_dir", flags.name, "where workerlog.N goes", "log", "DIR"),
    Flag("--log_overwrite", flags.switch, "empty the logs at the start", "false", "BOOL"),
    Flag("--run_mode", flags.one_of("collective"), "only collective", metavar="MODE"),
    Flag("--max_restart", flags.integer(0), "restarts, with --elastic_level 1", "3", "N"),
    Flag("--elastic_level", flags.integer(-1, 2), "1 or 2 restarts failed workers", "-1", "N"),
    Flag("--elastic_timeout", flags.seconds, "how long to wait for more nodes", "30", "T"),
    Flag("--log_level", str, NO_EFFECT, metavar="LEVEL"),
    Flag("--sort_ip", flags.switch, NO_EFFECT, metavar="BOOL"),
    Flag("--legacy", flags.switch, NO_EFFECT, metavar="BOOL"),
    Flag("--enable_gpu_log", flags.switch, NO_EFFECT, metavar="BOOL"),
    Flag("--max-restarts", flags.integer(0), "restarts, at any --elastic_level", metavar="N"),
    Flag("--shutdown-timeout", flags.seconds, "grace in a stop or resize", "15m", "T"),
]

FLAGS = flags.with_variables(
    "PADDLE_",
    _FLAGS,
    without=("--legacy", "--enable_gpu_log", "--max-restarts", "--shutdown-timeout"),
)
