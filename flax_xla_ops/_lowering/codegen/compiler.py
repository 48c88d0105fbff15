"""Compiles a program to machine code, and registers it with XLA."""

import ctypes
import hashlib
import threading
from functools import cache

import jax
from llvmlite import binding as llvm

from flax_xla_ops._lowering.codegen import runtime
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.target import Target

_lock = threading.Lock()
_registered: set[str] = set()


def register_program(prefix: str, program: Program, inputs: int) -> str:
    """Returns the name by which XLA calls ``program``, whose first buffers are its ``inputs``.

    The name is a hash of the code and the CPU, so JAX's compilation cache cannot mix kernels up.
    """
    target, results = program.target, program.num_buffers - inputs + 1
    source, counts = program.write_source(), (inputs, results, program.workers, program.tasks)
    digest = hashlib.sha256(repr((source, counts, target.cpu, target.features)).encode())
    name = name_prefix(prefix) + digest.hexdigest()[:20]
    with _lock:
        if name not in _registered:
            address = _load(source + runtime.write_handler(name, *counts), name, target)
            handler = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address))
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
            _registered.add(name)
    return name


def name_prefix(kernel: str) -> str:
    """Returns how the names of the custom calls for a kind of kernel start."""
    return f"flax_xla_ops_{kernel}_"


def compile_source(source: str, target: Target) -> bytes:
    """Compiles LLVM IR to an object file. The target need not be this machine."""
    machine = _get_machine(target.triple, target.cpu, target.features)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()  # LLVM would abort the process on invalid IR
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # puts variables in registers
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    return machine.emit_object(module)


def _load(source: str, name: str, target: Target) -> int:
    """Returns the address of the function ``name``, which stays valid for the process's life."""
    engine = _get_engine(target.triple)
    for text, symbol in (runtime.write_runtime, runtime.RUN), (lambda: source, name):
        if not engine.get_function_address(symbol):
            engine.add_object_file(llvm.ObjectFileRef.from_data(compile_source(text(), target)))
            engine.finalize_object()
    return engine.get_function_address(name)


def _make_machine(triple: str, cpu: str = "", features: str = "") -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


_get_machine = cache(_make_machine)


@cache
def _get_engine(triple: str) -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _make_machine(triple))
    # Never freed, because XLA's threads may still be running a kernel while Python exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
