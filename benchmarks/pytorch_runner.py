"""Prepares a workload to be timed in PyTorch, with its best settings."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks import pytorch_layers
from benchmarks.cases import PeerWorkload
from benchmarks.timing import measure_medians

Run = Callable[[], Any]
Wrap = Callable[[Any], Any]
"""``torch.compile``, or nothing."""

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_TRIAL_SECONDS = 0.5


def prepare(workload: PeerWorkload, *, compiled: bool) -> Run:
    torch.set_flush_denormal(True)  # as XLA does
    model, x = build_model_and_input(workload, DEVICE)
    if compiled:
        torch.compiler.reset()  # after a few models it would fall back to eager calls
    wrap = torch.compile if compiled else lambda f: f
    if workload.mode == "inference":
        dtype = getattr(torch, workload.dtype)
        model, x = model.to(dtype).eval(), x.to(dtype)
        return partial(_infer, wrap(model), x) if compiled else _choose_fastest_inference(model, x)
    if workload.mode == "gradients":
        x = x.to(getattr(torch, workload.dtype)).requires_grad_()
    autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=workload.dtype == "bfloat16")
    make = _make_training_step if workload.mode == "training" else _make_gradient_step
    return make(model, autocast(model.forward), x, wrap)


def build_model_and_input(workload: PeerWorkload, device: str) -> tuple[nn.Module, torch.Tensor]:
    model = workload.build(pytorch_layers).to(device)
    if workload.vocabulary:
        return model, torch.randint(workload.vocabulary, workload.shape, device=device)
    x = torch.randn(workload.shape, device=device)
    if workload.channels_first:
        return model, x
    layout = _CHANNELS_LAST.get(x.ndim, torch.preserve_format)
    return model.to(memory_format=layout), x.movedim(-1, 1)


def _make_training_step(model: nn.Module, forward: Any, x: torch.Tensor, wrap: Wrap) -> Run:
    first = forward(x)
    labels = torch.randint(first.shape[1], first[:, 0].shape, device=DEVICE)
    loss = wrap(lambda x: functional.cross_entropy(forward(x).float(), labels))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        loss(x).backward()
        optimizer.step()
        _wait()

    return step


def _make_gradient_step(model: nn.Module, forward: Any, x: torch.Tensor, wrap: Wrap) -> Run:
    forward = wrap(forward)

    def step() -> None:
        y = forward(x)
        torch.autograd.grad(y, [x, *model.parameters()], y.detach())
        _wait()

    return step


def _choose_fastest_inference(model: nn.Module, x: torch.Tensor) -> Run:
    """``optimize_for_inference`` converts layouts around some layers, so it does not always win."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated

        def freeze() -> Any:
            return torch.jit.freeze(torch.jit.trace(model, x, check_trace=False))

        models = [model, freeze()]
        if x.dtype == torch.float32:  # its oneDNN layouts need bfloat16 instructions otherwise
            models.append(torch.jit.optimize_for_inference(freeze()))
    runs = [partial(_infer, each, x) for each in models]
    seconds = measure_medians(runs, _TRIAL_SECONDS)
    return runs[seconds.index(min(seconds))]


def _infer(model: Any, x: torch.Tensor) -> None:
    with torch.inference_mode():
        model(x)
    _wait()


def _wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
