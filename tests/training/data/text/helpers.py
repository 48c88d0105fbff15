"""Writing and loading text files."""

from flax_xla_ops.training.data import load_dataset

TEXT = "The café at the corner,\n\n  where the 猫 sat\nthere.\n" * 20


def load_text(path, contents, **options):
    path.write_bytes(contents)
    return load_dataset(path, task="text", **options)
