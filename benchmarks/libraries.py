"""Adapters for the baseline libraries: array conversion, differentiation and synchronisation."""

import importlib
import importlib.util
import os
import platform

import jax
import numpy as np


def _import_if_installed(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


torch = _import_if_installed("torch")
pandas = _import_if_installed("pandas")
bottleneck = _import_if_installed("bottleneck")
ON_CPU = jax.default_backend() == "cpu"
TORCH_DEVICE = "cpu" if ON_CPU else "cuda"


class NumPyAdapter:
    @staticmethod
    def from_numpy(x):
        return x

    @staticmethod
    def to_numpy(x):
        return x

    @staticmethod
    def wait_for_result(result):
        return result

    stack_results = staticmethod(np.stack)
    make_backward = None


class TorchAdapter:
    @staticmethod
    def from_numpy(x):
        if x.dtype.name == "bfloat16":
            return torch.tensor(x.astype(np.float32), dtype=torch.bfloat16, device=TORCH_DEVICE)
        return torch.tensor(x, device=TORCH_DEVICE)

    @staticmethod
    def to_numpy(x):
        if x.dtype == torch.bfloat16:
            x = x.float()
        return x.detach().cpu().numpy()

    @staticmethod
    def wait_for_result(result):
        if not ON_CPU:
            torch.cuda.synchronize()
        return result

    @staticmethod
    def stack_results(results):
        return torch.stack(results)

    @staticmethod
    def make_backward(function, x, other_arguments, cotangent):
        output = function(x.requires_grad_(), *other_arguments)
        cotangent = cotangent.reshape(output.shape)
        return lambda: torch.autograd.grad(output, x, cotangent, retain_graph=True)[0].contiguous()


# The installed libraries that run on JAX's default device.
BASELINE_LIBRARIES = {
    name: adapter
    for name, adapter, is_available in (
        ("numpy", NumPyAdapter, ON_CPU),
        ("torch", TorchAdapter, torch and (ON_CPU or torch.cuda.is_available())),
        ("pandas", NumPyAdapter, pandas and ON_CPU),
        ("bottleneck", NumPyAdapter, bottleneck and ON_CPU),
    )
    if is_available
}


def describe_machine():
    machine = {"device": jax.devices()[0].device_kind, "cores": os.cpu_count(), "python": platform.python_version()}
    return machine | {module.__name__: module.__version__ for module in (jax, np, torch, pandas, bottleneck) if module}
