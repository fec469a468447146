"""A worker process. It performs orders until its owner is gone."""

import random
import sys
import tempfile
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection

import numpy as np

from sepbench.contracts.errors import InputError, NotApplicable, PluginError
from sepbench.host import progress
from sepbench.host.text import brief
from sepbench.plugins.registry import Registry, describe
from sepbench.running import work  # noqa: F401  For the fork server to import.
from sepbench.running.messages import Answer, Failure, Sendable
from sepbench.running.parcels import Parcel, receive, send

SLOW_IMPORTS = ("pandas", "scipy.optimize", "scipy.stats", "sklearn.base", "torch._dynamo", "foolbox")
"""Libraries that only some jobs need. Once a worker has imported one, later workers start with it."""
_LONGEST_TRACE = 20_000


def serve(connection: Connection) -> None:
    np.random.seed()
    random.seed()
    tempfile.tempdir = None
    Registry()
    send(connection, "ready")  # Imports do not count against the first job's time limit.
    parcels: dict[str, Parcel] = {}
    while True:
        try:
            order, new = receive(connection)
        except (EOFError, OSError):
            return
        parcels = {name: new.get(name) or parcels[name] for name in order.parcels}
        with progress.listening(lambda status: send(connection, status)):
            result = _result(order, parcels)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        send(connection, Answer(result, [name for name in SLOW_IMPORTS if name in sys.modules]))
        del result


def _result(order: Sendable, parcels: Mapping[str, Parcel]) -> object:
    try:
        return order.perform(parcels)
    except NotApplicable as error:
        return Failure(brief(str(error)), applicable=False)
    except (InputError, PluginError) as error:
        return Failure(brief(str(error)), refused=isinstance(error, InputError))
    except BaseException as error:
        return Failure(brief(describe(error)), trace=brief(traceback.format_exc(), _LONGEST_TRACE))
