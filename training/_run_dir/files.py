"""The names of the files in a run's folder, and an atomic way to write them."""

from pathlib import Path

RUNS_DIR = "runs"
"""Where the command line puts runs by default."""

SETTINGS_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
CURVES_FILE = "curves.png"
TOKENIZER_FILE = "tokenizer.json"
LOCK_FILE = ".lock"
CHECKPOINTS_DIR = "checkpoints"

DISK_FULL_ADVICE = "Make room there, and run the same again."


def atomic_write(path: Path, content: bytes) -> None:
    """Replaces a file in one step, unless it already holds ``content``."""
    if path.is_file() and path.read_bytes() == content:
        return
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise OSError(
            f"{path} could not be written: {error.strerror}. {DISK_FULL_ADVICE}"
        ) from error
    finally:
        draft.unlink(missing_ok=True)
