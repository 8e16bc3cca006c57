"""What ``outlast run`` says to a wrong command line, and to ``--help``."""

import os
import shlex
import socket
import sys

import pytest

from outlast.errors import UsageError
from outlast.platforms.launch_builder import build_launch


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("missing.py", "missing.py does not exist"),
        ("", "no script"),
        ("accelerate launch ok.py", "write --launcher accelerate instead"),
        ("--num_gpus 2 ok.py", "put --launcher deepspeed before it"),
        ("--config_file a.yaml ok.py", "put --launcher accelerate before it"),
        ("--min-work 1 ok.py", "did you mean --min-workers"),
        ("--n 2 ok.py", "--n could be"),
        ("--nproc-per-node 0 ok.py", "--nproc-per-node"),
        ("--nproc-per-node 1000000 ok.py", "--nproc-per-node"),
        ("--nproc-per-node gpu ok.py", "--nproc-per-node gpu"),
        ("--nnodes 3:2 ok.py", "--nnodes"),
        ("--nnodes 2 --node-rank 2 ok.py", "--node-rank"),
        ("--nnodes 2 --rdzv-endpoint host:port ok.py", "--rdzv-endpoint"),
        ("--nnodes 2 --rdzv-endpoint http://a:1 ok.py", "--rdzv-endpoint"),
        ("--rdzv-conf last_call_timeout=soon ok.py", "--rdzv-conf last_call_timeout"),
        ("--checkpoint-every 0 ok.py", "--checkpoint-every"),
        ("--checkpoint-dir saves ok.py --resume ''", "--resume has no value"),
        ("--hang-timeout -1 ok.py", "--hang-timeout"),
        ("--score loss ok.py", "--score"),
        ("--min-workers 2 ok.py", "--min-workers"),
        ("--max-restarts", "--max-restarts needs a value"),
        ("-m no_such_module", "no_such_module"),
        ("--no-python no-such-program", "no-such-program"),
        ("--run-dir ftp://somewhere ok.py", "ftp://somewhere"),
        ("--log-dir ok.py ok.py", "--log-dir"),
        ("--validate nowhere:f ok.py", "no module named nowhere"),
        ("--validate judging ok.py", "MODULE:FUNCTION"),
        ("--launcher paddle --bare ok.py", "--bare and --launcher paddle"),
    ],
)
def test_a_bad_flag_is_named_in_one_line(notebook, arguments, named):
    notebook.script("", "ok.py")
    with pytest.raises(UsageError) as caught:
        build_launch(shlex.split(arguments))
    (line,) = str(caught.value).splitlines()
    assert named in line
    assert os.listdir(notebook.folder) == ["ok.py"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--nproc-per-nod3 2", "did you mean --nproc-per-node"),
        ("--master-port BUSY", "--master-port: port BUSY is in use"),
        ("--nnodes 2 --master-port BUSY", "--master-port: port BUSY is in use"),
        ("--nnodes 1:2 --rdzv-endpoint localhost:BUSY", "--rdzv-endpoint: port BUSY is in use"),
        ("--run-dir ok.py/below", "--run-dir"),
        ("--run-dir /proc/nowhere", "--run-dir"),
    ],
)
def test_bad_usage_gets_one_line_that_names_it_and_starts_nothing(lab, arguments, named):
    lab.script("import kit; kit.note('ran')", "ok.py")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        run = lab.run(*arguments.replace("BUSY", port).split(), "ok.py", code=2)
    assert len(run.output.splitlines()) == 1
    assert named.replace("BUSY", port) in run.output
    assert not lab.notes()
    assert not lab.run_dir.exists()


def test_help_and_the_package_import_no_heavy_module(lab):
    code = """
        import sys, outlast
        from outlast.cli.main import main
        assert main(["--help"]) == main(["run", "--help"]) == 0
        assert not {"torch", "numpy", "asyncio"} & set(sys.modules)
    """
    assert "--nproc-per-node" in lab.spawn(sys.executable, lab.script(code)).exits().output
