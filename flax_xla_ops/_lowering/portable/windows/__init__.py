"""The data movement that convolutions and pools share.

``halo_tiling`` pads the input, ``taps`` reads windows from the padded array, and ``phases``
skips the zeros of a dilated input. The geometry itself is in ``_core.windows``.
"""
