"""A ``Report`` as text and as HTML."""

from flax_xla_ops.spmd import Collective, Report
from flax_xla_ops.spmd._report.report import Memory


def test_text_and_html():
    big = Collective("all-gather", ("<a>", "b"), 1024, 3, "/x/<f>.py:7 (backward)", '"><s>')
    result = Report([big, Collective("all-reduce", ("b",), 4, 1, "/x/g.py:9")], Memory(1, 2, 3))
    assert repr(result).splitlines()[:4] == [
        "collective  axes      each  count    total  source",
        "all-gather  <a>,b  1.0 KiB      3  3.0 KiB  <f>.py:7 (backward)",
        "all-reduce  b          4 B      1      4 B  g.py:9",
        "Traffic per device: 3.0 KiB",
    ]
    page = result._repr_html_()
    assert all(f"<{name}>" not in page and f"&lt;{name}&gt;" in page for name in "afs")
    assert "width:120px" in page
