"""The collectives that the U-Net runs when its images are split by height."""

from tests.models.helpers import BATCH, ops_and_axes, trace_collectives


def test_a_split_by_height_sends_only_halos_and_statistics():
    collectives = trace_collectives("unet", "height=2")
    assert ops_and_axes(collectives) == {("collective-permute", "height"), ("all-reduce", "height")}
    assert (
        sum(collective.count for collective in collectives if collective.op == "collective-permute")
        == 2 * 6
    )
    assert max(collective.bytes for collective in collectives) == 4 * BATCH * 8 * 8  # one row
