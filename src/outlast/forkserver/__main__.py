"""``serve FD AGENT_PID ...`` is the fork server; ``script ...`` or ``module ...`` a fresh worker.

The fork server ignores its further arguments. They are the user's command, so that ``ps`` shows
what the workers run.
"""

import sys


def main() -> None:
    if not sys.flags.safe_path:
        del sys.path[0]  # This folder. The script's own takes its place.
    import socket

    from outlast.forkserver import script
    from outlast.forkserver.server import Server

    if sys.argv[1] == "serve":
        server = Server(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
        request = server.serve()
        script.start(request, preloaded=server.preloaded)
    else:
        script.run(sys.argv[1], sys.argv[2:])


if __name__ == "__main__":
    main()
