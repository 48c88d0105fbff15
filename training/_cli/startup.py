"""Setting JAX up for a command: devices, hosts, memory and the compilation cache."""

import logging
import math
import os
import sys
import warnings
from argparse import Namespace
from pathlib import Path

import jax
from jax.sharding import Mesh

from flax_xla_ops import keep_freed_memory
from flax_xla_ops.spmd._mesh import format_mesh, make_mesh

_MAX_CACHE_BYTES = 2**30


def set_up_jax(args: Namespace) -> Mesh:
    """Configures JAX and returns the mesh. It must run before JAX's first computation."""
    keep_freed_memory()
    if args.devices is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.devices)
    _silence_failed_save_logs()
    if args.coordinator:
        # On the CPU, a cache hit makes a run of several processes hang.
        jax.config.update("jax_enable_compilation_cache", False)
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    elif "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "flax_xla_ops" / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
    _initialize_distributed(args.coordinator, args.processes, args.process_id)
    must_use_all_devices = args.devices is not None or jax.process_count() > 1
    return _make_checked_mesh(args.mesh, must_use_all_devices)


def _silence_failed_save_logs() -> None:
    """Hides the traceback of each write that a failed save abandons. The save itself raises."""

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = hook
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    for name in "absl", "asyncio", "concurrent.futures":
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _initialize_distributed(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> None:
    if coordinator == "auto":
        jax.distributed.initialize()
    elif coordinator and processes and process_id is not None and process_id < processes:
        # By default JAX probes for a cloud's metadata server and listens on every interface.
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


def _make_checked_mesh(sizes: dict[str, int], must_use_all_devices: bool) -> Mesh:
    needed, available = abs(math.prod(sizes.values())), jax.device_count()
    leaves_devices_idle = needed < available and -1 not in sizes.values()
    if needed > available or (must_use_all_devices and leaves_devices_idle):
        raise ValueError(
            f"--mesh {format_mesh(sizes)} needs {needed} devices, but the run has {available}. "
            f"Pass --devices {math.ceil(needed / jax.process_count())}, or change the mesh."
        )
    return make_mesh(**sizes)  # type: ignore[arg-type]
