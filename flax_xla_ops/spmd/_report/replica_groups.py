"""Parses an HLO collective's replica groups, to find the mesh axes that it spans.

XLA prints groups in three forms:

- a list, ``{{0,2},{1,3}}``, which is also the form of a permutation's pairs;
- an iota, ``[2,2]<=[2,2]T(1,0)``: a range, reshaped, transposed and reshaped again;
- axes of a mesh of XLA's own, ``mesh['x'=2,'y'=2] {'x'}``.
"""

import math
import re
from collections.abc import Mapping

import numpy as np

QUOTED_AXIS = r"'((?:[^'\\]|\\.)*+)'"
_LIST = r"\{(?:\{[\d, ]*+\},? ?)*+\}"
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_MESH = (
    rf"mesh\[(?P<sizes>(?:{QUOTED_AXIS}|[^'\]])*+)\](?:, ?device_ids=\((?P<ids>[^{{]*)\))? ?"
    rf"\{{(?P<axes>(?:{QUOTED_AXIS}|[^'}}])*+)\}}"
)
_GROUPS = re.compile(
    rf'(?:replica_groups|source_target_pairs)="?({_LIST}|\[[\d,]+\]<={_IOTA}|{_MESH})'
)


def extract_groups(attributes: str) -> str:
    """Returns the text of an instruction's groups or pairs. ``{}`` stands for all devices."""
    match = _GROUPS.search(attributes.partition(", metadata={")[0])
    return match[1] if match else "{}"


def find_spanned_axes(text: str, mesh_shape: Mapping[str, int]) -> tuple[str, ...]:
    """Returns the mesh axes on which the devices of any one group have different positions."""
    sizes = tuple(mesh_shape.values())
    groups = _parse_groups(text) or [list(range(math.prod(sizes)))]
    members = [device for group in groups for device in group]
    leaders = [group[0] for group in groups for _ in group]
    if not mesh_shape or max(members) >= math.prod(sizes):
        return ()
    positions = zip(
        mesh_shape, np.unravel_index(members, sizes), np.unravel_index(leaders, sizes), strict=True
    )
    return tuple(axis for axis, member, leader in positions if np.any(member != leader))


def parse_integers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _parse_groups(text: str) -> list[list[int]]:
    if mesh := re.fullmatch(_MESH, text):
        return _parse_mesh_groups(mesh["sizes"], mesh["ids"], mesh["axes"])
    shape, is_iota, devices = text.partition("<=")
    if is_iota:
        return _parse_devices(devices).reshape(-1, parse_integers(shape)[-1]).tolist()
    return [parse_integers(group) for group in re.findall(r"\{([\d, ]+)\}", text)]


def _parse_devices(text: str) -> np.ndarray:
    """Parses a list of devices, or ``[2,4]T(1,0)``: a range in that shape, transposed."""
    if not (iota := re.search(_IOTA, text)):
        return np.array(parse_integers(text))
    shape, order = parse_integers(iota[1]), parse_integers(iota[2] or "")
    devices = np.arange(math.prod(shape)).reshape(shape)
    return (devices.transpose(order) if order else devices).ravel()


def _parse_mesh_groups(sizes: str, ids: str | None, axes: str) -> list[list[int]]:
    """Parses the mesh form. The sub-axis ``'x':(2)4`` is the 4 in ``x`` factored as 2x4x..."""
    shape = {name: int(size) for name, size in re.findall(rf"{QUOTED_AXIS}=(\d+)", sizes)}
    positions = np.arange(math.prod(shape.values()))
    strides = dict(zip(shape, len(positions) // np.cumprod(list(shape.values())), strict=True))
    leaders = positions.copy()
    for name, major_size, size in re.findall(rf"{QUOTED_AXIS}(?::\((\d+)\)(\d+))?", axes):
        length = int(size or shape[name])
        stride = strides[name] * shape[name] // (int(major_size or 1) * length)
        leaders -= positions // stride % length * stride
    devices = _parse_devices(ids) if ids else positions
    return devices[np.argsort(leaders)].reshape(len(set(leaders)), -1).tolist()
