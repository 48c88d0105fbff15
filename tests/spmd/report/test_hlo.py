"""Parsing HLO text, including its replica groups and forms that the CPU never prints."""

import pytest

from flax_xla_ops.spmd._report import hlo


def parse_instructions(*instructions, before=""):
    body = "".join(f"  %i.{i} = {text}\n" for i, text in enumerate(instructions))
    text = f"HloModule m\n\n{before}ENTRY %main () -> f32[] {{\n{body}}}\n"
    return hlo.find_collectives(text, {"a": 2, "b": 2, "c": 2}, ())


@pytest.mark.parametrize(
    ("groups", "axes"),
    [
        ("{}", "abc"),
        ("{{0,2},{1,3},{4,6},{5,7}}", "b"),
        ("{{0},{1},{2},{3},{4},{5},{6},{7}}", ""),
        ("[2,4]<=[8]", "bc"),
        ("[4,2]<=[2,4]T(1,0)", "a"),
        ("mesh['x'=2,'y'=4] {'x'}", "a"),
        ("mesh['x'=2,'y'=4] {'x','y':(2)2}", "ac"),
        ("mesh['x'=2,'y'=4] {'y':(1)2}", "b"),
        ("mesh['x'=2,'y'=4], device_ids=([2,2,2]T(1,0,2)) {'x'}", "b"),
        ("mesh['x'=4,'y'=2], device_ids=(0,4,1,5,2,6,3,7) {'y'}", "a"),
    ],
)
def test_every_form_of_replica_groups(groups, axes):
    (result,) = parse_instructions(f"f32[] all-reduce(%x), replica_groups={groups}, to_apply=%add")
    assert result.axes == tuple(axes)


@pytest.mark.parametrize(
    ("shape", "op", "size"),
    [
        ("(pred[3]{0}, /*index=1*/c128[2]{0}, token[])", "all-reduce", 35),
        ("(s4[5]{0:E(4)}, f8e4m3fn[2,3]{1,0}, f4e2m1fn[4]{0})", "all-to-all", 11),
        ("bf16[8,128]{1,0:T(8,128)(2,1)S(1)}", "all-gather", 2048),
        ("(f32[2]{0}, f32[3]{0})", "all-reduce-start", 20),
        ("((f32[2]{0}), f32[2]{0})", "all-reduce-start", 8),
        ("(f32[2,1]{1,0:T(2,1)}, f32[16,1]{1,0})", "all-gather-start", 64),
        ("((f32[1]{0}, s8[1]{0}), (f32[8]{0}, s8[8]{0}))", "all-gather-start", 40),
        ("(f32[2]{0}, f32[2]{0}, u32[]{:S(2)}, u32[]{:S(2)})", "collective-permute-start", 8),
        ("((f32[16]{0}), f32[2]{0})", "reduce-scatter-start", 8),
    ],
)
def test_types_and_asynchronous_pairs(shape, op, size):
    plain = op.removesuffix("-start")
    (result,) = parse_instructions(f"{shape} {op}(%x)", f"f32[99]{{0}} {plain}-done(%i.0)")
    assert (result.op, result.bytes) == (plain, size)


def test_calls_are_counted_without_being_unrolled():
    def computation(name, *instructions):
        return f"%{name} () -> f32[] {{\n" + "".join(f"  %x = {i}\n" for i in instructions) + "}\n"

    calls = [[f"f32[] call(), to_apply=%c{i}"] * 2 for i in range(1500)]
    before = computation("c0", "f32[] all-reduce(%x)") + computation("test", "s8[] all-gather(%x)")
    before += "".join(computation(f"c{i + 1}", *twice) for i, twice in enumerate(calls))
    trips = 'backend_config={"known_trip_count":{"n":"3"}}'
    result = parse_instructions(
        f"f32[] while(%x), condition=%test, body=%c1500, {trips}",
        "((), f32[]) async-start(), calls=%c0",
        "f32[] async-done(%i.1), calls=%c0",
        'f32[] add(%x, %x), metadata={op_name="a all-reduce(, calls=%c0, \\""}',
        before=before,
    )
    assert {c.op: c.executions.times for c in result} == {
        "all-reduce": 3 * 2**1500 + 1,
        "all-gather": 4,
    }
