"""The rows of the porting page, against the libraries or their recorded results; and the reference page."""

import json
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats

import jops
from tests.porting import ARRAYS, PADDLE_RESULTS, ROWS

DOCS = Path(__file__).parents[2] / "docs"


def convert_arrays(convert):
    return {name: convert(array) for name, array in ARRAYS.items()}


def make_pytorch_namespace():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return convert_arrays(torch.tensor) | dict(
        torch=torch, F=torch.nn.functional, rnn=torch.nn.utils.rnn, aten=torch.ops.aten
    )


def make_numpy_namespace():
    return ARRAYS | dict(np=np, scipy=scipy, tricks=np.lib.stride_tricks, rng=np.random.default_rng(0))


def make_pandas_namespace():
    return ARRAYS | dict(np=np, s=pd.Series(ARRAYS["v"]))


def make_jax_namespace():
    return convert_arrays(jax.numpy.asarray) | dict(jax=jax, jnp=jax.numpy)


NAMESPACE_FACTORIES = {
    "JAX": make_jax_namespace,
    "pandas": make_pandas_namespace,
    "PyTorch": make_pytorch_namespace,
    "ExecuTorch": make_pytorch_namespace,
    "NumPy": make_numpy_namespace,
}


def get_library_result(library, expression):
    if library == "Paddle":
        return np.array(json.loads(PADDLE_RESULTS.read_text())["results"][expression])
    result = eval(expression, NAMESPACE_FACTORIES[library]())
    return np.array(result.tolist() if hasattr(result, "tolist") else result)


@pytest.mark.parametrize("library, library_expression, jops_expression", ROWS)
def test_porting_row_matches_library(library, library_expression, jops_expression):
    expected = get_library_result(library, library_expression)
    result = np.asarray(
        eval(jops_expression, convert_arrays(jax.numpy.asarray) | dict(jops=jops, jnp=jax.numpy, key=jax.random.key(0)))
    )
    assert result.shape == expected.shape
    if "key" in jops_expression:
        assert scipy.stats.ks_2samp(result, expected, method="asymp").pvalue > 1e-3
    else:
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_every_library_has_rows():
    assert {library for library, *_ in ROWS} == {*NAMESPACE_FACTORIES, "Paddle"}


def test_reference_lists_every_op_with_example():
    listed = re.findall(r"^::: jops\.(\w+)$", (DOCS / "reference.md").read_text("utf-8"), re.MULTILINE)
    assert {*listed} == {*jops.__all__, "set"} - {"errors", "shapes"}
    assert all(">>>" in getattr(jops, name).__doc__ for name in listed if name.islower())


@pytest.mark.parametrize("window_name", ["blackman", "hann"])
def test_inverse_stft_recipe_matches_scipy(window_name):
    page = (DOCS / "porting.md").read_text("utf-8")
    namespace = dict(jops=jops, jnp=jax.numpy)
    exec(re.search(r"```python\n(def inverse_stft.*?)```", page, re.DOTALL)[1], namespace)
    window = scipy.signal.get_window(window_name, 64)
    spectrum = np.fft.rfft(np.random.default_rng(0).standard_normal((9, 64)))
    with warnings.catch_warnings(action="ignore"):  # the window's first sample is zero
        _, expected = scipy.signal.istft(spectrum.T / window.sum(), window=window, noverlap=48, boundary=False)
    actual = namespace["inverse_stft"](np.complex64(spectrum), np.float32(window), 16)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
