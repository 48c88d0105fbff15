"""The settings of glibc's allocator, each seen in a process of its own."""

import os
import platform
import subprocess
import sys

import pytest

from flax_xla_ops import keep_freed_memory

IS_GLIBC = platform.libc_ver()[0] == "glibc"

# Prints the page faults of reusing a large buffer, on a thread as XLA does.
COUNT_FAULTS = """
import resource, threading
import flax_xla_ops

def run():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bytearray(128 << 20)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

threading.Thread(target=run).start()
"""


@pytest.mark.parametrize(
    ("variables", "keeps"),
    [
        ({}, True),
        ({"FLAX_XLA_OPS_KEEP_FREED_MEMORY": "0"}, False),
        ({"MALLOC_MMAP_THRESHOLD_": "65536"}, False),
    ],
)
def test_importing_keeps_freed_memory_unless_the_user_has_chosen(variables, keeps):
    faults = subprocess.check_output(
        [sys.executable, "-c", COUNT_FAULTS], env=os.environ | variables
    )
    assert not IS_GLIBC or (int(faults) < 32) == keeps


def test_takes_effect_exactly_on_glibc():
    code = "import flax_xla_ops; print(flax_xla_ops.keep_freed_memory())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str(IS_GLIBC)


def test_does_nothing_on_another_c_library(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("musl", "1.2"))
    assert keep_freed_memory() is False
