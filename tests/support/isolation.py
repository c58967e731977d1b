"""Running a command where Ray can reach nothing: by default it contacts outside addresses, cloud metadata among them.

    python tests/support/isolation.py COMMAND...

The command gets a network namespace that has only loopback, and a private home. It gets a PID namespace too,
where that is allowed, so that nothing outlives it and Ray's search for "auto" finds nobody else's cluster.
"""

import fcntl
import functools
import http.server
import os
import pathlib
import socket
import struct
import subprocess
import sys
import tempfile
import threading

_MARK = "GPUPOOL_TEST_ISOLATED"
_SETTINGS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def sees_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def is_inside():
    return _MARK in os.environ


def require():
    """Raise unless it is safe to start Ray, or connect to it, from this process."""
    if not sees_only_loopback():
        raise RuntimeError(f"Ray may run only where there is nothing but loopback. Use {__file__}")
    if not is_inside() or not _SETTINGS.items() <= os.environ.items() or "RAY_ADDRESS" in os.environ:
        raise RuntimeError(f"Ray may run only with the settings that {__file__} makes")


@functools.cache
def _unshare():
    """The first form of `unshare` that works here, and otherwise why none does."""
    problem = ""
    for processes in ["--pid", "--kill-child", "--mount-proc"], []:
        for user in [], ["--map-root-user"]:
            command = ["unshare", "--net", *user, *processes]
            try:
                trial = subprocess.run([*command, sys.executable, __file__, "--inside"], capture_output=True, text=True)
            except FileNotFoundError:
                return None, "the unshare program is not installed"
            if trial.returncode == 0:
                return command, ""
            problem = trial.stderr.strip().rpartition("\n")[2]
    return None, problem


def obstacle():
    """Why no namespace can be made here, or None."""
    command, problem = _unshare()
    return None if command else f"Ray needs a network namespace with only loopback, and none can be made: {problem}"


def wrap(command):
    """The command line that runs `command` in isolation."""
    if problem := obstacle():
        raise RuntimeError(problem)
    return [*_unshare()[0], sys.executable, __file__, "--inside", *map(str, command)]


class _Sink(http.server.BaseHTTPRequestHandler):
    """Takes the report that Ray sends even with usage statistics off."""

    def do_POST(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def _run_inside(command):
    if not sees_only_loopback():
        sys.exit("the new namespace has more than loopback")
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    if not command:
        return 0
    sink = http.server.HTTPServer(("127.0.0.1", 0), _Sink)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    # Short, because Ray's sockets lie under it.
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as home:
        pathlib.Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {k: v for k, v in os.environ.items() if not (k.startswith("RAY_") or k.lower().endswith("_proxy"))}
        private = {"HOME": home, "RAY_TMPDIR": home, _MARK: "1"}
        private["RAY_USAGE_STATS_REPORT_URL"] = f"http://127.0.0.1:{sink.server_port}/"
        child = subprocess.Popen(command, env=inherited | _SETTINGS | private)
        while (ended := os.wait())[0] != child.pid:  # the first process of a PID namespace inherits its orphans
            pass
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        return child.returncode


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        sys.exit(_run_inside(sys.argv[2:]))
    line = wrap(sys.argv[1:])
    os.execvp(line[0], line)
