"""A process that imports torch and the built-in plugins once, and forks a worker whenever it is asked.

Workers then start in milliseconds, and share the memory of those imports. The server runs no plugin's work, so it
is always free to kill a worker whose owner has let go or died, even one that hangs in C code.
"""

import atexit
import ctypes
import gc
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.metadata import entry_points
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
_KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}
"""The limits that glibc may work its way up to. Below them it returns each batch's pages, and faults them in again."""
_PR_SET_PDEATHSIG = 1


class ForkServer:
    """The owner's end. The process starts on first use, and again if it has died."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], Connection, dict[str, str]] | None = None
        self._imports: set[str] = set()

    def start(self) -> Connection:
        """Let the imports begin, if they have not."""
        search = {name: os.environ.get(name, "") for name in ("PYTHONPATH", "PYTHONHOME")}
        with self._lock:
            if self._running and (self._running[0].poll() is not None or self._running[2] != search):
                self.close()
            if self._running is None:
                ours, theirs = Pipe()
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno()],
                        env=_KEEP_HEAP | os.environ | _ONE_THREAD,
                        start_new_session=True,
                    )
                self._running = process, ours, search
            return self._running[1]

    def fork(self) -> tuple[Connection, Connection]:
        """A connection to a new worker, and its lifeline.

        Anything sent on the lifeline kills the worker, and so does closing it. The exit code comes back on it.
        """
        (connection, theirs), (lifeline, held) = Pipe(), Pipe()
        with self._lock, theirs, held:
            control = self.start()
            with suppress(OSError):  # The server has just died, which the lifeline will show.
                control.send((os.environ | _ONE_THREAD, Path.cwd(), sys.path, sorted(self._imports)))
                for descriptor in (theirs.fileno(), held.fileno(), 1, 2):
                    send_handle(control, descriptor, 0)
        return connection, lifeline

    def preload(self, imports: Iterable[str]) -> None:
        with self._lock:
            self._imports |= set(imports)

    def close(self) -> None:
        """For when no worker is left."""
        with self._lock:
            if self._running:
                (process, control, _), self._running = self._running, None
                control.close()
                process.kill()
                process.wait()


local_server = ForkServer()
atexit.register(local_server.close)


def _serve(control: Connection) -> Connection | None:
    """Returns a connection in each new worker, and None in the server once its owner is gone."""
    workers: dict[int, Connection] = {}
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    selector.register(woken, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is woken:
                woken.recv(4096)
            elif key.fileobj is not control:
                selector.unregister(key.fileobj)
                _kill(key.data)
            else:
                try:
                    environment, folder, path, imports = control.recv()
                    theirs, held, *outputs = (recv_handle(control) for _ in range(4))
                except (EOFError, OSError):
                    for pid in workers:
                        _kill(pid)
                    return None
                os.environ.clear()
                os.environ.update(environment)
                _import(imports)
                lifeline, server = Connection(held), os.getpid()
                if not (pid := os.fork()):
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    for each in (control, lifeline, *workers.values()):
                        each.close()
                    woken.close()
                    waker.close()
                    _settle(server, folder, path, outputs)
                    os.set_inheritable(theirs, False)
                    return Connection(theirs)
                for descriptor in (theirs, *outputs):
                    os.close(descriptor)
                workers[pid] = lifeline
                selector.register(lifeline, selectors.EVENT_READ, pid)
        while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] in workers:
                with suppress(OSError):
                    os.killpg(ended[0], signal.SIGKILL)  # Whatever it started.
                with workers.pop(ended[0]) as lifeline:
                    with suppress(KeyError):
                        selector.unregister(lifeline)
                    with suppress(OSError):
                        lifeline.send(os.waitstatus_to_exitcode(ended[1]))


def _settle(server: int, folder: Path, path: list[str], outputs: list[int]) -> None:
    """Give a new worker its own process group, and its owner's folder, module path and output."""
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != server:
        os._exit(1)
    os.chdir(folder)
    sys.path[:] = path
    for number, descriptor in enumerate(outputs, 1):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # A worker that was just forked has no group yet.
        with suppress(OSError):
            kill(pid, signal.SIGKILL)


def _import(names: Iterable[str]) -> None:
    for name in names:
        with suppress(Exception):  # The worker that needs it reports the fault.
            import_module(name)
    gc.freeze()  # A collection in a worker would otherwise copy every page that holds an object.


def main() -> None:
    gc.disable()
    from sepbench.running import worker

    # Other plugins load in the workers: they may start threads or a GPU, which do not survive a fork.
    _import(entry.module for entry in entry_points(group="sepbench") if entry.dist and entry.dist.name == "sepbench")
    gc.enable()
    if connection := _serve(Connection(int(sys.argv[1]))):
        worker.serve(connection)
    os._exit(0)


if __name__ == "__main__":
    main()
