"""Handing a ``Popen`` call over to a process that exists already. See ``support.warm``.

A request is one packet with the command, its folder and its variables. Its first descriptor is a
pipe for the reply: the pid of the process, and then the end of the file once that is ready.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import re
import signal
import socket
import subprocess
import sys
import weakref

_FOLDER = os.path.dirname(__file__)
_ROLE = "TEST_WARM_ROLE"
_READ_BY_IMPORTS = re.compile(
    "(?!TORCH_NCCL_)"  # Those are read when a process group is made.
    "(TORCH|PYTORCH|PYTHON|TRITON|CUDA|OMP|GOMP|KMP|MKL|OPENBLAS|LD_|MALLOC|LANG|LC_|TZ|TMP)"
)


def read_by_imports(variables):
    """The variables that Python, torch or their native libraries may read as they are loaded."""
    return {name: value for name, value in variables.items() if _READ_BY_IMPORTS.match(name)}


def with_role(variables, *role):
    """The variables with which a new Python calls ``play_role``."""
    path = f"{_FOLDER}:{variables['PYTHONPATH']}"
    return variables | {"PYTHONPATH": path, _ROLE: " ".join(map(str, role))}


def play_role():
    """Undoes ``with_role``, so that nothing inherits it. Python's startup goes on afterwards."""
    role, fd, *arguments = os.environ.pop(_ROLE).split()
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(":")[2]
    sys.path.remove(_FOLDER)
    channel = socket.socket(fileno=int(fd))
    channel.set_inheritable(False)
    if role == "template":
        _be_template(channel, arguments)
    else:
        _divert_fork_server(channel, int(arguments[0]), arguments[1])


class Popen(subprocess.Popen):
    """Asks the other end of a channel for the child, and does not fork."""

    def __init__(self, channel, command, **options):
        self._channel, self._options = channel, options
        super().__init__(command, **options)

    def _execute_child(self, command, *arguments):
        pipes, options = arguments[9:15], self._options  # Both ends of stdin, stdout and stderr.
        streams = enumerate((pipes[0], pipes[3], pipes[5]))
        fds = {number: number if fd == -1 else fd for number, fd in streams}
        fds |= {fd: fd for fd in options.get("pass_fds", ())}
        request = {
            "command": list(command),
            "cwd": os.path.abspath(options.get("cwd", ".")),
            "env": dict(options["env"]),
            "fds": list(fds),
            "new_session": options.get("start_new_session", False),
        }
        reply, their_end = os.pipe()
        socket.send_fds(self._channel, [marshal.dumps(request)], [their_end, *fds.values()])
        os.close(their_end)
        with open(reply, "rb") as file:
            self.pid = int(file.read())
        self._child_created = True
        self._close_pipe_fds(*pipes)


def _be_template(channel, modules):
    """Returns only in a spare that has become a fork server."""
    fingerprint = _fingerprint(os.environ)
    gc.disable()  # As the fork server's own preload does.
    _import_for_good(modules)
    gc.freeze()
    gc.enable()
    channel.send(b"!")
    while True:
        request, fds = _receive(channel)
        if not (middle := os.fork()):
            break
        os.waitpid(middle, 0)  # The reply ends only when pytest has adopted the orphan.
        for fd in fds:
            os.close(fd)
    if os.fork():
        os._exit(0)
    channel.close()
    agents_end, spares_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if spare := os.fork():
        spares_end.close()
        agents_end.set_inheritable(True)
        _exec_agent(request, fds, agents_end.detach(), spare, fingerprint)
    agents_end.close()
    for fd in fds:
        os.close(fd)
    _become_fork_server(spares_end)


def _import_for_good(modules):
    """Imports them so that no fork tears them down when it exits, which takes 0.4 s of CPU.

    The rest of an exit is as usual: threads are joined, ``atexit`` runs, and the objects of the
    script and of Outlast are finalized.
    """
    names, libc = [], ctypes.CDLL(None)
    atexit.register(lambda: [sys.modules.pop(name, None) for name in names])  # This runs last.
    for name in modules:
        importlib.import_module(name)
    names += (name for name in sys.modules if name.partition(".")[0] in ("torch", "sympy", "numpy"))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([sys.modules[name] for name in names]))
    for finalizer in weakref.finalize._registry:  # They unregister torch's operators.
        finalizer.atexit = False
    libc.on_exit(libc._exit, None)  # This runs before the destructors of torch's C++ libraries.


def _exec_agent(request, fds, *role):
    _apply(request, fds)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # As Popen does.
        signal.signal(number, signal.SIG_DFL)
    command = request["command"]
    os.execvpe(command[0], command, with_role(request["env"], "agent", *role))


def _divert_fork_server(channel, spare, fingerprint):
    """In the agent, whose first child is its fork server."""
    real = subprocess.Popen

    class FirstPopen(real):  # A class, because annotations such as ``Popen[bytes]`` are evaluated.
        def __new__(cls, command, **options):
            subprocess.Popen = real
            with channel:
                if "serve" in command and _fingerprint(options["env"]) == fingerprint:
                    return Popen(channel, command, **options)
            os.waitpid(spare, 0)
            return real(command, **options)

    subprocess.Popen = FirstPopen


def _become_fork_server(channel):
    request, fds = _receive(channel)
    channel.close()
    agents_network = f"/proc/{os.getppid()}/ns/net"
    if os.readlink(agents_network) != os.readlink("/proc/self/ns/net"):
        with open(agents_network) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.clear()
    os.environ.update(request["env"])
    sys.orig_argv = request["command"]
    sys.argv = request["command"][2:]  # Without "python -u".
    os.close(_apply(request, fds))


def _receive(channel):
    """Ends this process if the other end has closed."""
    data, fds, _, _ = socket.recv_fds(channel, 2**20, 16)
    if not data:
        os._exit(0)
    return marshal.loads(data), fds


def _apply(request, fds):
    """Does what Popen does between fork and exec. Returns the reply's pipe, which exec closes."""
    reply, *moved = (fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 512) for fd in fds)  # Out of the way.
    for fd in fds:
        os.close(fd)
    for fd, number in zip(moved, request["fds"], strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(request["cwd"])
    if request["new_session"]:
        os.setsid()
    os.write(reply, b"%d" % os.getpid())
    return reply


def _fingerprint(variables):
    return repr(sorted(read_by_imports(variables).items())).encode().hex()
