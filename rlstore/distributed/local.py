"""Starts Ray on this machine alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from rlstore.distributed.actors import library
from rlstore.errors import ArgumentError, StateError

LOOPBACK = "127.0.0.1"


def init_local(**options: object) -> Any:
    """`ray.init(**options)` for a Ray of one node that listens on loopback and contacts nothing.

    The result is Ray's context: `with init_local():` shuts Ray down at the end.
    """
    fixed = {"address": "local", "include_dashboard": False, "_node_ip_address": LOOPBACK}
    for name in fixed.keys() & options.keys():
        raise ArgumentError(f"init_local sets {name} itself. To choose it, call ray.init().")
    ray = library()
    if ray.is_initialized():
        raise StateError("This process is connected to Ray already. Call ray.shutdown() first.")
    with on_loopback():
        return ray.init(**fixed, **options)


@contextmanager
def on_loopback() -> Iterator[None]:
    """Nodes that are started inside this reach no other address.

    Ray's arguments aren't enough. It replaces 127.0.0.1 with the address from which it can reach a
    public DNS server, unless clusters are switched off. And with the dashboard and usage reporting
    both off, it still starts a dashboard process, whose one job is then to ask the clouds' metadata
    servers where it runs. That has no switch, so the process isn't started.
    """
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = {name: os.environ.get(name) for name in settings}
    with (
        patch.object(library("ray._private.ray_constants"), "ENABLE_RAY_CLUSTER", False),
        patch.object(library("ray._private.node").Node, "start_api_server"),
    ):
        os.environ.update(settings)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
