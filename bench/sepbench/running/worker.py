"""A worker process, started by `sandbox` with a socket and a pipe. It performs orders until its parent is gone."""

import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from sepbench.contracts.errors import InputError, NotApplicable, PluginError
from sepbench.running.sandbox import Failure


def _die_with_parent(lifeline: int) -> None:
    """The parent never writes to this pipe, so the read ends when the parent does, even by SIGKILL."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    connection, lifeline = Connection(int(sys.argv[1])), int(sys.argv[2])
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
    from sepbench.plugins.registry import Registry, describe
    from sepbench.running import work  # noqa: F401

    Registry()
    connection.send("ready")  # Imports do not count against the first job's time limit.
    parcels: dict[str, bytes] = {}
    while True:
        try:
            order, new = connection.recv()
            parcels = {name: parcels[name] for name in order.parcels - set(new)}
            parcels |= {name: connection.recv_bytes() for name in new}
        except (EOFError, OSError):
            return
        try:
            answer = order.perform(parcels)
        except NotApplicable as error:
            answer = Failure(str(error), applicable=False)
        except (InputError, PluginError) as error:
            answer = Failure(str(error))
        except BaseException as error:
            answer = Failure(describe(error), trace=traceback.format_exc())
        connection.send(answer)


if __name__ == "__main__":
    main()
