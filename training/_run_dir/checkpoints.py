"""Orbax checkpoints, which hold named arrays and JSON metadata. Nothing is pickled."""

import os
import re
from pathlib import Path

import jax
import orbax.checkpoint as ocp

from flax_xla_ops._core.dtypes import is_typed_key, unwrap_key
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.training._run_dir.files import CHECKPOINTS_DIR, DISK_FULL_ADVICE
from flax_xla_ops.training._run_dir.leaf_names import flatten_with_names, map_with_names
from flax_xla_ops.training._run_dir.settings import FORMAT, Settings, check_format

_MAX_TO_KEEP = 2


class Checkpoints:
    """Saves and restores one run's checkpoints. Every process must make the same calls."""

    def __init__(self, folder: Path, *, writable: bool = False) -> None:
        self._path = (folder / CHECKPOINTS_DIR).absolute()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_MAX_TO_KEEP if writable else None,
            create=writable,
            cleanup_tmp_directories=writable,
            enable_async_checkpointing=False,
        )
        self._manager = ocp.CheckpointManager(self._path, options=options)

    @property
    def latest_step(self) -> int:
        """The step of the latest complete checkpoint, or 0 if there is none."""
        return self._manager.latest_step() or 0

    def save(self, step: int, state: PyTree, settings: Settings) -> None:
        """Saves ``state``, and deletes an older checkpoint only once this one is complete."""
        previous = self.latest_step
        arrays = {name: unwrap_key(x) for name, x in flatten_with_names(state).items()}
        about = {"format": FORMAT, "next_batch": step, "settings": settings}
        args = ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), about=ocp.args.JsonSave(about))
        try:
            self._manager.save(step, args=args, force=True)
        except (OSError, ValueError) as error:  # TensorStore raises ValueError.
            intact = f"The checkpoint of step {previous} is intact. " if previous else ""
            raise OSError(
                f"Step {step} could not be saved in {self._path}: {_describe_cause(error)}. "
                f"{intact}{DISK_FULL_ADVICE}"
            ) from error

    def restore(self, target: PyTree) -> PyTree:
        """Returns the latest checkpoint, with the structure and shardings of ``target``.

        It may have been saved on another mesh, and may hold more arrays than ``target``.
        """
        step = self.latest_step
        types = {name: _stored_type(x) for name, x in flatten_with_names(target).items()}
        restore_args = ocp.checkpoint_utils.construct_restore_args(types)
        args = ocp.args.Composite(
            state=ocp.args.PyTreeRestore(types, restore_args=restore_args, partial_restore=True),
            about=ocp.args.JsonRestore(),
        )
        try:
            checkpoint = self._manager.restore(step, args=args)
        except Exception as error:  # Orbax raises plain Exception.
            raise ValueError(
                f"The checkpoint {self._path / str(step)} is damaged, or is another model's: "
                f"{_describe_cause(error)}. To go back to the one before, move it away."
            ) from error
        check_format(checkpoint.about, self._path)

        def restore_leaf(name: str, x: jax.Array) -> jax.Array:
            if not isinstance(array := checkpoint.state.get(name), jax.Array):
                raise ValueError(f"The checkpoint in {self._path} has no {name}.")
            if is_typed_key(x):
                return jax.random.wrap_key_data(array, impl=jax.random.key_impl(x))
            return array

        return map_with_names(restore_leaf, target)

    def close(self) -> None:
        self._manager.close()


def _stored_type(x: jax.Array) -> jax.ShapeDtypeStruct:
    array = unwrap_key(x)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)


def _describe_cause(error: BaseException) -> str:
    """Returns the root cause of an error, without TensorStore's pages of detail."""
    if error.__cause__ is not None:
        return _describe_cause(error.__cause__)
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return getattr(error, "strerror", None) or str(error).partition(" [")[0]
