"""``keep_freed_memory``, which must not change the process that runs the tests."""

import platform
import subprocess
import sys

from flax_xla_ops import keep_freed_memory


def test_takes_effect_exactly_on_glibc():
    code = "import flax_xla_ops; print(flax_xla_ops.keep_freed_memory())"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.strip() == str(platform.libc_ver()[0] == "glibc")


def test_does_nothing_on_another_c_library(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("musl", "1.2"))
    assert keep_freed_memory() is False
