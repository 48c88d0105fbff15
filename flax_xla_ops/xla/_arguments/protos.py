"""The messages of XLA's ``xla_data.proto`` that the ops take, parsed by the protobuf library."""

from functools import cache
from typing import Any

# Each message's field numbers and names. A star marks a repeated field.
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
# Every other field is an int64 or an enum, which are encoded the same way.
_FIELD_TYPES = {"replicate_on_last_tile_dim": "TYPE_BOOL", "tuple_shardings*": "TYPE_MESSAGE"}

# The fields left out of these, such as the tile's shape and source metadata, change no result.
_PARTLY_DECLARED = {"OpSharding"}


def is_proto(value: object) -> bool:
    """Returns whether ``value`` is a protobuf message, or could be a serialised one."""
    return isinstance(value, bytes | bytearray | str) or hasattr(value, "SerializeToString")


def parse_proto(name: str, value: Any, message_type: str) -> Any:
    """Returns the argument ``name``, a message of ``message_type`` or its bytes, as a message."""
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    advice = f"Pass a {message_type} proto, or the result of its SerializeToString()."
    given_type = getattr(getattr(value, "DESCRIPTOR", None), "name", message_type)
    if given_type != message_type or not is_proto(value):
        raise TypeError(f"{name} is of type {type(value).__name__}. {advice}")
    if isinstance(value, str):
        value = value.encode()
    data = bytes(value) if isinstance(value, bytes | bytearray) else value.SerializeToString()
    try:
        message = _make_message_class(message_type).FromString(data)
    except DecodeError as error:
        raise ValueError(f"{name} is {data!r}, which does not parse. {advice}") from error
    unknown = {field.field_number for field in UnknownFieldSet(message)}
    if message_type in _PARTLY_DECLARED:
        unknown &= _MESSAGES[message_type].keys()  # declared fields of the wrong wire type
    if unknown:
        raise ValueError(f"{name} has fields {sorted(unknown)} that do not belong. {advice}")
    return message


@cache
def _make_message_class(message_type: str) -> Any:
    """Builds the class in its own descriptor pool, so that it cannot clash with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name=f"{message_type}.proto", syntax="proto3")
    fields = file.message_type.add(name=message_type).field
    for number, name in _MESSAGES[message_type].items():
        field_type = _FIELD_TYPES.get(name, "TYPE_INT64")
        fields.add(
            name=name.rstrip("*"),
            number=number,
            label="LABEL_REPEATED" if name.endswith("*") else "LABEL_OPTIONAL",
            type=field_type,
            type_name=message_type if field_type == "TYPE_MESSAGE" else None,
        )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(message_type))
