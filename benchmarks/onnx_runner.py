"""Prepares inference to be timed in ONNX Runtime on the CPU, from PyTorch's model."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime
import torch

from benchmarks.cases import PeerWorkload
from benchmarks.pytorch_runner import build_model_and_input


def prepare(workload: PeerWorkload) -> Callable[[], Any]:
    model, x = build_model_and_input(workload, "cpu")
    # ONNX's convolutions are channels first. The runtime picks its own layout between them.
    x = x.contiguous()
    exported = io.BytesIO()
    # The TorchScript exporter is deprecated, but it is quick and needs no more packages.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (x,), exported, input_names=["x"], dynamo=False)

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    # Its default counts the host's cores, even those that this process may not use.
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")  # as XLA does
    session = onnxruntime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
    return partial(session.run, None, {"x": x.numpy()})
