"""The structs of XLA's foreign function interface that the runtime reads and writes.

They follow ``xla/ffi/api/c_api.h``, which jaxlib ships. Fields that we do not use are numbered.
"""

import ctypes
import re
from functools import cache
from pathlib import Path

import jax

VERSION = (0, 1)
"""The version that our handlers claim. XLA accepts any that it is compatible with."""
METADATA_EXTENSION = 1
INTERNAL_ERROR = 13

_POINTER, _INT, _INT64 = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64


def _describe(name: str, *fields: tuple[str, type]) -> type[ctypes.Structure]:
    """Returns a struct that starts, as most do, with its size and a list of extensions."""
    header = [("struct_size", ctypes.c_size_t), ("extension_start", _POINTER)]
    return type(name, (ctypes.Structure,), {"_fields_": [*header, *fields]})


def _skip(first: int, count: int) -> list[tuple[str, type]]:
    return [(f"_{number}", _POINTER) for number in range(first, first + count)]


ApiVersion = _describe("Api_Version", ("major_version", _INT), ("minor_version", _INT))
Buffer = _describe("Buffer", ("dtype", _INT), ("data", _POINTER))
Args = _describe("Args", ("size", _INT64), ("types", _POINTER), ("args", _POINTER))
Rets = _describe("Rets", ("size", _INT64), ("types", _POINTER), ("rets", _POINTER))
CallFrame = _describe(
    "CallFrame",
    ("api", _POINTER),
    ("ctx", _POINTER),
    ("stage", _INT),
    ("args", Args),
    ("rets", Rets),
)
Api = _describe(
    "Api",
    ("api_version", ApiVersion),
    ("internal_api", _POINTER),
    ("XLA_FFI_Error_Create", _POINTER),
    *_skip(0, 1),
    ("XLA_FFI_Error_Destroy", _POINTER),
    *_skip(1, 8),
    ("XLA_FFI_ThreadPool_Schedule", _POINTER),
    ("XLA_FFI_ThreadPool_NumThreads", _POINTER),
)
CreateError = _describe("Error_Create_Args", ("message", _POINTER), ("errc", _INT))
DestroyError = _describe("Error_Destroy_Args", ("error", _POINTER))
Schedule = _describe(
    "ThreadPool_Schedule_Args", ("ctx", _POINTER), ("task", _POINTER), ("data", _POINTER)
)
CountThreads = _describe("ThreadPool_NumThreads_Args", ("ctx", _POINTER), ("num_threads", _POINTER))


class Metadata(ctypes.Structure):
    _fields_ = (("struct_size", ctypes.c_size_t), ("api_version", ApiVersion), ("traits", _INT))


class Extension(ctypes.Structure):
    _fields_ = (("struct_size", ctypes.c_size_t), ("type", _INT), ("next", _POINTER))


class MetadataExtension(ctypes.Structure):
    _fields_ = (("extension_base", Extension), ("metadata", _POINTER))


_CHECKED = (ApiVersion, Buffer, Args, Rets, CallFrame, Api, Metadata)
_CHECKED += (CreateError, DestroyError, Schedule, CountThreads)  # type: ignore[assignment]


@cache
def is_layout_known() -> bool:
    """Returns whether the installed jaxlib lays these structs out as we do."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    return header.exists() and matches_header(header.read_text("utf-8"))


def matches_header(text: str) -> bool:
    """Returns whether a C header has our major version, and our fields in our order."""
    text = re.sub(r"//.*", "", text)
    if not re.search(rf"#define XLA_FFI_API_MAJOR {VERSION[0]}\b", text):
        return False
    for struct in _CHECKED:
        body = re.search(rf"struct XLA_FFI_{struct.__name__} {{(.*?)}}", text, re.S)
        theirs = re.findall(r"(\w+)\)?;", body[1]) if body else []
        ours = [field[0] for field in struct._fields_]
        pairs = zip(ours, theirs, strict=False)
        if len(theirs) < len(ours) or any(a != b and not a.startswith("_") for a, b in pairs):
            return False
    return True
