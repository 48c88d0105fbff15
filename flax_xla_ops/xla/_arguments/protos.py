"""The messages of XLA's ``xla_data.proto`` that ops take, read by the protobuf library."""

from functools import cache
from typing import Any

_ENUM_OR_INT, _FLAG, _SHARDING = "TYPE_INT64", "TYPE_BOOL", "TYPE_MESSAGE"
_FIELD_TYPES = {"replicate_on_last_tile_dim": _FLAG, "tuple_shardings*": _SHARDING}

# Field numbers and names. A star marks a repeated field.
_MESSAGES = {
    "ConvolutionDimensionNumbers": {
        3: "kernel_input_feature_dimension",
        4: "kernel_output_feature_dimension",
        6: "kernel_spatial_dimensions*",
        7: "input_batch_dimension",
        8: "input_feature_dimension",
        9: "output_batch_dimension",
        10: "output_feature_dimension",
        11: "input_spatial_dimensions*",
        12: "output_spatial_dimensions*",
    },
    "DotDimensionNumbers": {
        1: "lhs_contracting_dimensions*",
        2: "rhs_contracting_dimensions*",
        3: "lhs_batch_dimensions*",
        4: "rhs_batch_dimensions*",
    },
    "GatherDimensionNumbers": {
        1: "offset_dims*",
        2: "collapsed_slice_dims*",
        3: "start_index_map*",
        4: "index_vector_dim",
        5: "operand_batching_dims*",
        6: "start_indices_batching_dims*",
    },
    "ScatterDimensionNumbers": {
        1: "update_window_dims*",
        2: "inserted_window_dims*",
        3: "scatter_dims_to_operand_dims*",
        4: "index_vector_dim",
        5: "input_batching_dims*",
        6: "scatter_indices_batching_dims*",
    },
    "PrecisionConfig": {1: "operand_precision*", 2: "algorithm"},
    "OpSharding": {
        1: "type",
        3: "tile_assignment_dimensions*",
        4: "tile_assignment_devices*",
        5: "tuple_shardings*",
        6: "replicate_on_last_tile_dim",
        8: "last_tile_dims*",
        9: "iota_reshape_dims*",
        10: "iota_transpose_perm*",
    },
}
# Its other fields, such as the tile's shape and source metadata, change no result.
_HAS_OTHER_FIELDS = {"OpSharding"}


def is_proto(value: Any) -> bool:
    return isinstance(value, bytes | bytearray | str) or hasattr(value, "SerializeToString")


def parse(name: str, value: Any, kind: str) -> Any:
    """Reads the argument called ``name``: a message of type ``kind``, or its bytes."""
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    advice = f"Pass a {kind} proto, or the result of its SerializeToString()."
    found = getattr(getattr(value, "DESCRIPTOR", None), "name", kind)
    if found != kind or not is_proto(value):
        raise TypeError(f"{name} is of type {type(value).__name__}. {advice}")
    if isinstance(value, str):
        value = value.encode()
    data = bytes(value) if isinstance(value, bytes | bytearray) else value.SerializeToString()
    try:
        message = _message_class(kind).FromString(data)
    except DecodeError as error:
        raise ValueError(f"{name} is {data!r}, which does not parse. {advice}") from error
    strays = {field.field_number for field in UnknownFieldSet(message)}
    if kind in _HAS_OTHER_FIELDS:
        strays &= _MESSAGES[kind].keys()
    if strays:
        raise ValueError(f"{name} has fields {sorted(strays)} that do not belong. {advice}")
    return message


@cache
def _message_class(kind: str) -> Any:
    """Built in a pool of its own, so that it cannot clash with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name=f"{kind}.proto", syntax="proto3")
    fields = file.message_type.add(name=kind).field
    for number, name in _MESSAGES[kind].items():
        field_type = _FIELD_TYPES.get(name, _ENUM_OR_INT)
        fields.add(
            name=name.rstrip("*"),
            number=number,
            label="LABEL_REPEATED" if name.endswith("*") else "LABEL_OPTIONAL",
            type=field_type,
            type_name=kind if field_type == _SHARDING else None,
        )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(kind))
