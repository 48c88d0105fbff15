"""Orbax checkpoints: named arrays, and JSON about them. Nothing is pickled."""

import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from flax_xla_ops.training._run_dir.names import by_name, map_named
from flax_xla_ops.training._run_dir.run_dir import CHECKPOINTS, FORMAT, MAKE_ROOM, check_format

_KEPT = 2


class Checkpoints:
    """Those of one run. Every process must make the same calls."""

    def __init__(self, folder: Path, *, writing: bool = False) -> None:
        self._path = (folder / CHECKPOINTS).absolute()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_KEPT if writing else None,
            create=writing,
            cleanup_tmp_directories=writing,
            enable_async_checkpointing=False,
        )
        self._manager = ocp.CheckpointManager(self._path, options=options)

    def close(self) -> None:
        self._manager.close()

    @property
    def step(self) -> int:
        """The latest that was saved whole, or 0."""
        return self._manager.latest_step() or 0

    def save(self, step: int, state: Any, settings: dict[str, Any]) -> None:
        """An older checkpoint goes only once this one is whole."""
        before = self.step
        arrays = {name: _stored(x) for name, x in by_name(state).items()}
        about = {"format": FORMAT, "next_batch": step, "settings": settings}
        parts = ocp.args.Composite(
            state=ocp.args.PyTreeSave(arrays), about=ocp.args.JsonSave(about)
        )
        try:
            self._manager.save(step, args=parts, force=True)
        except (OSError, ValueError) as error:  # TensorStore raises the latter
            kept = f"The checkpoint of step {before} is intact. " if before else ""
            raise OSError(
                f"Step {step} could not be saved in {self._path}: {_cause(error)}. {kept}"
                + MAKE_ROOM
            ) from error

    def restore(self, like: Any) -> Any:
        """The latest values of ``like``'s arrays, laid out as those are, on whatever mesh."""
        wanted = {name: _stored_type(x) for name, x in by_name(like).items()}
        how = ocp.checkpoint_utils.construct_restore_args(wanted)
        state = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
        parts = ocp.args.Composite(state=state, about=ocp.args.JsonRestore())
        try:
            found = self._manager.restore(self.step, args=parts)
        except Exception as error:  # Orbax raises that very class
            raise ValueError(
                f"The checkpoint {self._path / str(self.step)} is damaged, or is another model's: "
                f"{_cause(error)}. To go back to the one before, move it away."
            ) from error
        check_format(found.about, self._path)

        def restored(name: str, x: Any) -> jax.Array:
            if not isinstance(array := found.state.get(name), jax.Array):
                raise ValueError(f"The checkpoint in {self._path} has no {name}.")
            return (
                jax.random.wrap_key_data(array, impl=jax.random.key_impl(x))
                if _is_key(x)
                else array
            )

        return map_named(restored, like)


def _cause(error: BaseException) -> str:
    """Without TensorStore's pages of detail."""
    if error.__cause__ is not None:
        return _cause(error.__cause__)
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return getattr(error, "strerror", None) or str(error).partition(" [")[0]


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _stored(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if _is_key(x) else x


def _stored_type(x: jax.Array) -> jax.ShapeDtypeStruct:
    array = _stored(x)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
