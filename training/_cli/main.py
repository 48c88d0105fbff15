"""The entry point of ``flax-xla-ops``.

JAX is imported only after the arguments are parsed, so that ``--help`` answers at once.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from flax_xla_ops.training._cli.parser import make_parser

if TYPE_CHECKING:
    from jax.sharding import Mesh


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. An error that the user can fix is reported on one line."""
    args = make_parser().parse_args(arguments)
    try:
        from flax_xla_ops.training._cli.startup import set_up_jax

        run_command(args, mesh=set_up_jax(args))
    except (ValueError, OSError, FloatingPointError, ImportError) as error:
        print(f"flax-xla-ops: error: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
        # A clean exit would wait for the other processes, which are waiting for this one.
        (os._exit if args.coordinator else sys.exit)(1)
    except KeyboardInterrupt:
        sys.exit(130)


def run_command(args: Namespace, mesh: "Mesh") -> None:
    import jax

    from flax_xla_ops.training._cli import commands

    with jax.set_mesh(mesh):
        getattr(commands, args.command)(args)
