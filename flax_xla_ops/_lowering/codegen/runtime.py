"""The LLVM IR that runs a kernel's tasks on XLA's threads. All kernels share one copy.

The calling thread and its helpers take tasks from one counter. A thread waits only for tasks that
have already begun, so a busy pool cannot deadlock it. A helper may start after the call has
returned, and then finds no task: so the job is on the heap, and its last owner frees it.
"""

import ctypes

from flax_xla_ops._lowering.codegen import ffi

RUN = "flax_xla_ops_run"

_TYPES = """
%Stage = type {i64, i64, ptr}                    ; first task, end task, function
%Kernel = type {i64, i64, i64, i64, ptr}         ; inputs, results, workers, tasks, stages
"""

_FAILURE = "A generated kernel of flax_xla_ops accessed memory outside its buffer."
_UNKNOWN = "XLA called a generated kernel of flax_xla_ops with structs that it does not know."


class _Job(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("next", "done", "owners", "workers", "failed")),
        ("kernel", ctypes.c_void_p),
        ("buffers", ctypes.c_void_p * 0),
    ]


def write_handler(name: str, inputs: int, results: int, workers: int, tasks: list[int]) -> str:
    """Returns the IR of the function that XLA calls for a kernel with these ``tasks`` a stage."""
    starts = [sum(tasks[:number]) for number in range(len(tasks) + 1)]
    stages = ", ".join(
        f"%Stage {{i64 {starts[number]}, i64 {starts[number + 1]}, ptr @stage{number}}}"
        for number in range(len(tasks))
    )
    return f"""{_TYPES}
@stages = private constant [{len(tasks)} x %Stage] [{stages}]
@kernel = private constant %Kernel
    {{i64 {inputs}, i64 {results}, i64 {workers}, i64 {starts[-1]}, ptr @stages}}
declare ptr @{RUN}(ptr, ptr)
define ptr @{name}(ptr %frame) nounwind {{
  %error = tail call ptr @{RUN}(ptr %frame, ptr @kernel)
  ret ptr %error
}}
"""


def _field(name: str, pointer: str, struct: type[ctypes.Structure], path: str) -> str:
    """Returns IR that points ``name`` at a field, which may be nested, as in ``"args.args"``."""
    offset = 0
    for part in path.split("."):
        offset += getattr(struct, part).offset
        struct = dict(field[:2] for field in struct._fields_)[part]  # type: ignore[assignment,misc]
    return f"%{name} = getelementptr i8, ptr %{pointer}, i64 {offset}"


def _load(name: str, pointer: str, struct: type[ctypes.Structure], path: str, kind: str) -> str:
    return f"{_field(f'{name}.at', pointer, struct, path)}\n  %{name} = load {kind}, ptr %{name}.at"


def _call_api(name: str, function: str, struct: type[ctypes.Structure], **fields: str) -> str:
    """Returns IR that calls a function of ``%api`` with a struct, and names its error ``name``."""
    lines = [_load(f"{name}.function", "api", ffi.Api, f"XLA_FFI_{function}", "ptr")]
    header = {"struct_size": f"i64 {ctypes.sizeof(struct)}", "extension_start": "ptr null"}
    for field, value in (header | fields).items():
        lines.append(_field(f"{name}.{field}", "request", struct, field))
        lines.append(f"store {value}, ptr %{name}.{field}")
    return "\n  ".join([*lines, f"%{name} = call ptr %{name}.function(ptr %request)"])


def write_runtime() -> str:
    """Returns the IR that defines ``RUN(frame, kernel)``."""
    return f"""{_TYPES}
@failure = private constant [{len(_FAILURE) + 1} x i8] c"{_FAILURE}\\00"
@unknown = private constant [{len(_UNKNOWN) + 1} x i8] c"{_UNKNOWN}\\00"
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i64 @llvm.smin.i64(i64, i64)

; Returns once this many tasks have finished.
define internal void @wait(ptr %job, i64 %count) {{
  {_field("done", "job", _Job, "done")}
  br label %look
look:
  %finished = load atomic i64, ptr %done acquire, align 8
  %ready = icmp sge i64 %finished, %count
  br i1 %ready, label %out, label %yield
yield:
  call i32 @sched_yield()
  br label %look
out:
  ret void
}}

; Runs tasks until none is left.
define internal void @work(ptr %job) {{
entry:
  {_load("kernel", "job", _Job, "kernel", "ptr")}
  {_field("next", "job", _Job, "next")}
  {_field("done", "job", _Job, "done")}
  {_field("failed", "job", _Job, "failed")}
  {_field("buffers", "job", _Job, "buffers")}
  {_field("workers", "job", _Job, "workers")}
  %worker = atomicrmw add ptr %workers, i64 1 monotonic
  %fields = load %Kernel, ptr %kernel
  %tasks = extractvalue %Kernel %fields, 3
  %stages = extractvalue %Kernel %fields, 4
  br label %take
take:
  %task = atomicrmw add ptr %next, i64 1 monotonic
  %more = icmp slt i64 %task, %tasks
  br i1 %more, label %find, label %out
find:
  %at = phi ptr [%stages, %take], [%following, %find]
  %stage = load %Stage, ptr %at
  %end = extractvalue %Stage %stage, 1
  %following = getelementptr %Stage, ptr %at, i64 1
  %found = icmp slt i64 %task, %end
  br i1 %found, label %run, label %find
run:
  %first = extractvalue %Stage %stage, 0
  %function = extractvalue %Stage %stage, 2
  call void @wait(ptr %job, i64 %first)
  %number = sub i64 %task, %first
  call void %function(i64 %number, i64 %worker, ptr %buffers, ptr %failed)
  atomicrmw add ptr %done, i64 1 acq_rel
  br label %take
out:
  ret void
}}

define internal void @release(ptr %job) {{
  {_field("owners", "job", _Job, "owners")}
  %were = atomicrmw sub ptr %owners, i64 1 acq_rel
  %last = icmp eq i64 %were, 1
  br i1 %last, label %free, label %out
free:
  call void @free(ptr %job)
  br label %out
out:
  ret void
}}

define internal void @help(ptr %job) {{
  call void @work(ptr %job)
  call void @release(ptr %job)
  ret void
}}

; Copies the data pointers of XLA's buffers.
define internal void @unpack(ptr %from, ptr %to, i64 %count) {{
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%j, %copy]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %copy, label %out
copy:
  %source = getelementptr ptr, ptr %from, i64 %i
  %buffer = load ptr, ptr %source
  {_load("data", "buffer", ffi.Buffer, "data", "ptr")}
  %slot = getelementptr ptr, ptr %to, i64 %i
  store ptr %data, ptr %slot
  %j = add i64 %i, 1
  br label %test
out:
  ret void
}}

; Frees an error, and returns whether there was one.
define internal i1 @discard(ptr %api, ptr %error) {{
  %request = alloca [8 x i64]
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %none, label %destroy
destroy:
  {_call_api("nothing", "Error_Destroy", ffi.DestroyError, error="ptr %error")}
  ret i1 true
none:
  ret i1 false
}}

; Schedules helpers, up to the size of XLA's pool. If there is no pool, the caller works alone.
define internal void @start_helpers(ptr %api, ptr %ctx, ptr %job, i64 %workers) {{
entry:
  %request = alloca [8 x i64]
  %count = alloca i64
  store i64 1, ptr %count
  %alone = icmp eq i64 %workers, 1
  br i1 %alone, label %out, label %ask
ask:
  {_call_api("asked", "ThreadPool_NumThreads", ffi.CountThreads, ctx="ptr %ctx", num_threads="ptr %count")}
  call i1 @discard(ptr %api, ptr %asked)
  %pool = load i64, ptr %count
  %threads = call i64 @llvm.smin.i64(i64 %pool, i64 %workers)
  {_field("owners", "job", _Job, "owners")}
  br label %test
test:
  %started = phi i64 [1, %ask], [%next, %schedule]
  %more = icmp slt i64 %started, %threads
  br i1 %more, label %schedule, label %out
schedule:
  atomicrmw add ptr %owners, i64 1 monotonic
  {_call_api("error", "ThreadPool_Schedule", ffi.Schedule, ctx="ptr %ctx", task="ptr @help", data="ptr %job")}
  %refused = call i1 @discard(ptr %api, ptr %error)
  %next = add i64 %started, 1
  br i1 %refused, label %undo, label %test
undo:
  call void @release(ptr %job)
  br label %out
out:
  ret void
}}

define internal ptr @fail(ptr %api, ptr %message) {{
  %request = alloca [8 x i64]
  {_call_api("error", "Error_Create", ffi.CreateError, message="ptr %message", errc=f"i32 {ffi.INTERNAL_ERROR}")}
  ret ptr %error
}}

define ptr @{RUN}(ptr %frame, ptr %kernel) {{
  {_load("extension", "frame", ffi.CallFrame, "extension_start", "ptr")}
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %check, label %extended
extended:
  {_load("type", "extension", ffi.Extension, "type", "i32")}
  %is_query = icmp eq i32 %type, {ffi.METADATA_EXTENSION}
  br i1 %is_query, label %describe, label %check
describe:
  {_load("metadata", "extension", ffi.MetadataExtension, "metadata", "ptr")}
  {_field("version", "metadata", ffi.Metadata, "api_version")}
  store {{i64, ptr, i32, i32}}
    {{i64 {ctypes.sizeof(ffi.ApiVersion)}, ptr null, i32 {ffi.VERSION[0]}, i32 {ffi.VERSION[1]}}},
    ptr %version
  {_field("traits", "metadata", ffi.Metadata, "traits")}
  store i32 0, ptr %traits
  ret ptr null
check:
  {_load("api", "frame", ffi.CallFrame, "api", "ptr")}
  {_load("frame_size", "frame", ffi.CallFrame, "struct_size", "i64")}
  {_load("api_size", "api", ffi.Api, "struct_size", "i64")}
  %frame_fits = icmp uge i64 %frame_size, {ctypes.sizeof(ffi.CallFrame)}
  %api_fits = icmp uge i64 %api_size, {ctypes.sizeof(ffi.Api)}
  %fits = and i1 %frame_fits, %api_fits
  br i1 %fits, label %run, label %refuse
refuse:
  %refusal = call ptr @fail(ptr %api, ptr @unknown)
  ret ptr %refusal
run:
  %fields = load %Kernel, ptr %kernel
  %inputs = extractvalue %Kernel %fields, 0
  %results = extractvalue %Kernel %fields, 1
  %workers = extractvalue %Kernel %fields, 2
  %tasks = extractvalue %Kernel %fields, 3
  %pointers = add i64 %inputs, %results
  %words = add i64 %pointers, {ctypes.sizeof(_Job) // 8}
  %job = call ptr @calloc(i64 %words, i64 8)
  {_field("job.kernel", "job", _Job, "kernel")}
  store ptr %kernel, ptr %job.kernel
  {_field("owners", "job", _Job, "owners")}
  store i64 1, ptr %owners
  {_field("buffers", "job", _Job, "buffers")}
  {_load("args", "frame", ffi.CallFrame, "args.args", "ptr")}
  call void @unpack(ptr %args, ptr %buffers, i64 %inputs)
  {_load("rets", "frame", ffi.CallFrame, "rets.rets", "ptr")}
  %outputs = getelementptr ptr, ptr %buffers, i64 %inputs
  call void @unpack(ptr %rets, ptr %outputs, i64 %results)
  {_load("ctx", "frame", ffi.CallFrame, "ctx", "ptr")}
  call void @start_helpers(ptr %api, ptr %ctx, ptr %job, i64 %workers)
  call void @work(ptr %job)
  call void @wait(ptr %job, i64 %tasks)
  {_load("failed", "job", _Job, "failed", "i64")}
  call void @release(ptr %job)
  %fine = icmp eq i64 %failed, 0
  br i1 %fine, label %out, label %report
report:
  %error = call ptr @fail(ptr %api, ptr @failure)
  ret ptr %error
out:
  ret ptr null
}}
"""  # noqa: E501
