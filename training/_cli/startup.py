"""Setting JAX up for a command: devices, hosts, memory and the compilation cache."""

import logging
import math
import os
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from flax_xla_ops import keep_freed_memory
from flax_xla_ops.spmd._mesh import format_mesh, make_mesh

_CACHE_BYTES = 2**30


def start(arguments: Namespace) -> Mesh:
    """Must come before JAX first computes."""
    keep_freed_memory()
    if arguments.devices is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", arguments.devices)
    _quieten_failed_saves()
    if arguments.coordinator:
        jax.config.update("jax_enable_compilation_cache", False)  # see hosts.check_alike
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    elif "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "flax_xla_ops" / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    _join_hosts(arguments.coordinator, arguments.processes, arguments.process_id)
    return _mesh(arguments.mesh, every_device=arguments.devices or jax.process_count() > 1)


def _quieten_failed_saves() -> None:
    """Each write that a failed save leaves behind would print a page. The failure is reported."""

    def unraisable(lost: Any) -> None:
        if str(lost.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(lost)

    sys.unraisablehook = unraisable
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    for name in "absl", "asyncio", "concurrent.futures":
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _join_hosts(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if coordinator == "auto":
        jax.distributed.initialize()
    elif coordinator and processes and process_id is not None and process_id < processes:
        # Unless told, JAX probes for a cloud's metadata server and listens on every interface.
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
    elif (coordinator, processes, process_id) != (None, None, None):
        raise ValueError(
            "Several hosts need --coordinator HOST:PORT, --processes N, and a --process-id below "
            "N. On a cluster that JAX can detect, --coordinator auto is enough."
        )


def _mesh(sizes: dict[str, int], *, every_device: bool) -> Mesh:
    needed, available = abs(math.prod(sizes.values())), jax.device_count()
    if needed > available or (every_device and -1 not in sizes.values() and needed != available):
        raise ValueError(
            f"--mesh {format_mesh(sizes)} needs {needed} devices, but the run has {available}. "
            f"Pass --devices {math.ceil(needed / jax.process_count())}, or change the mesh."
        )
    return make_mesh(**sizes)  # type: ignore[arg-type]
