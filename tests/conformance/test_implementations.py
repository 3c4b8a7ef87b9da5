"""The reference implementations and every registered implementation, forced regardless of the thresholds."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops._core.config import force_implementation
from jops._core.registry import list_implementations
from tests.support import (
    TRACEABLE_OPS,
    assert_matches_oracle,
    assert_trees_equal,
    build_arguments,
    list_selected_implementations,
    parametrize_cases,
    partition_arguments,
    perturb_arguments,
    stack_arguments,
)
from tests.table import KEY, TABLE, ArraySpec

pytestmark = pytest.mark.usefixtures("skip_llvm_optimization")

MAX_SAMPLES_PER_IMPLEMENTATION = 1

# The oracles loop in Python, so larger results are compared with the reference implementation.
MAX_ORACLE_ELEMENTS = 10_000

# (op, sample) for the implementations that support no sample of the table.
EXTRA_SAMPLES = [
    ("segment_reduce", dict(x=ArraySpec(300), lengths=np.int32([170, 0, 121]))),
    ("segment_reduce", dict(x=ArraySpec(2100, 4), segment_ids=np.zeros(2100, np.int32), num_segments=2)),
    ("group_by", dict(segment_ids=np.arange(300, dtype=np.int32) % 7, num_segments=6)),
    ("randint", dict(key=KEY, shape=2**18 + 5, low=np.int32(-4), high=np.int32(1000))),
]

# These have implementations that no gradient uses.
FORWARD_MODE_OPS = {"rolling"}

SAMPLES = [*((op, sample) for op, info in TABLE.items() for sample in info.samples), *EXTRA_SAMPLES]

# These need x64, and have a test of their own.
COMPLEX128_SAMPLES = {
    "Scatter.scatter_complex_parts": ("pack", dict(x=ArraySpec(2048, 4), lengths=np.int32([3, 4] * 1024), size=7200)),
    "ScatterRows.scatter_complex_parts": (
        "as_strided_scatter",
        dict(x=ArraySpec(20), src=ArraySpec(3, 2), shape=(3, 2), stride=(5, 2)),
    ),
    "UnsortedReduce.multiply_sorted_entries": (
        "segment_reduce",
        dict(x=ArraySpec(6), segment_ids=np.int32([2, 0, 3, 2, 0, 2]), num_segments=3, reduce="prod"),
    ),
}

IMPLEMENTATIONS = [
    f"{op_type.__name__}.{implementation.name}"
    for op_type, implementation in list_implementations()
    if implementation.function.__module__.startswith("jops.")
    and (implementation.platform != "cpu" or jax.default_backend() == "cpu")
]


def build_program(op, sample):
    """A function from the traced operands to the result and the gradient of the float operands, and those operands."""
    function, operands = partition_arguments(op, build_arguments(sample))

    def compute_result_and_gradient(operands):
        floats = {name: x for name, x in operands.items() if x.dtype == np.float32}
        if not floats or not isinstance(out_type := jax.eval_shape(function, operands), jax.ShapeDtypeStruct):
            return function(operands), {}
        if not jnp.issubdtype(out_type.dtype, jnp.inexact):
            return function(operands), {}
        result, pull_back = jax.vjp(lambda floats: function(operands | floats), floats)
        cotangent = (np.arange(result.size) % 5 + 1).reshape(result.shape).astype(result.dtype)
        (derivatives,) = pull_back(cotangent)
        if op in FORWARD_MODE_OPS:
            tangents = jax.tree.map(jnp.cos, floats)
            derivatives["tangent"] = jax.jvp(lambda floats: function(operands | floats), (floats,), (tangents,))[1]
        return result, derivatives

    def run_program(operands):
        with jops.checks("poison"):
            return compute_result_and_gradient(operands)

    return run_program, operands


def list_sample_implementations(sample_index, forced_name):
    with force_implementation(forced_name):
        return list_selected_implementations(*build_program(*SAMPLES[sample_index]))


@cache
def list_op_types(sample_index):
    """The names of the op types in a sample's default program and its accelerator program."""
    selected = list_sample_implementations(sample_index, None)
    selected |= list_sample_implementations(sample_index, "accelerator")
    return {qualified_name.partition(".")[0] for qualified_name in selected}


def find_samples(qualified_name):
    """The first samples whose program contains this implementation when it is forced."""
    op_type, name = qualified_name.split(".")
    samples = []
    for index, sample in enumerate(SAMPLES):
        if op_type in list_op_types(index) and qualified_name in list_sample_implementations(index, name):
            samples.append(sample)
        if len(samples) == MAX_SAMPLES_PER_IMPLEMENTATION:
            break
    return samples


def assert_result_correct(op, result, arguments):
    if jax.tree.leaves(result)[0].size <= MAX_ORACLE_ELEMENTS:
        assert_matches_oracle(op, result, arguments)
        return
    with force_implementation("reference"):
        assert_trees_equal(result, getattr(jops, op)(**arguments), TABLE[op].is_data_movement)


def assert_gradients_close(actual, expected):
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*leaves, rtol=1e-5, atol=1e-5, strict=True)


def assert_implementation_matches(op, sample, forced_name, baseline_name):
    """Compare results with the oracle and gradients with `baseline_name`, with and without `vmap`."""
    program, operands = build_program(op, sample)
    batch_elements = [build_arguments(sample), perturb_arguments(sample, 1)]
    batch = stack_arguments(batch_elements, operands)
    with force_implementation(forced_name):
        result, gradient = jax.jit(program)(operands)
        batched_result, batched_gradient = jax.device_get(jax.jit(jax.vmap(program, axis_size=2))(batch))
    assert_result_correct(op, result, batch_elements[0])
    for index, arguments in enumerate(batch_elements):
        assert_result_correct(op, jax.tree.map(lambda x, index=index: x[index], batched_result), arguments)
    if not gradient:
        return
    with force_implementation(baseline_name):
        baseline = jax.jit(program)
        expected = [baseline({name: arguments[name] for name in operands})[1] for arguments in batch_elements]
    assert_gradients_close(gradient, expected[0])
    assert_gradients_close(batched_gradient, stack_arguments(expected, gradient))


@parametrize_cases("samples")
def test_reference_matches_oracle(op, case):
    arguments = build_arguments(case)
    with force_implementation("reference"):
        result = getattr(jops, op)(**arguments)
    assert_matches_oracle(op, result, arguments)


@pytest.mark.parametrize("op", TRACEABLE_OPS)
def test_reference_matches_default_under_vmap_and_grad(op):
    assert_implementation_matches(op, TABLE[op].samples[0], "reference", baseline_name=None)


@pytest.mark.parametrize("qualified_name", [name for name in IMPLEMENTATIONS if name not in COMPLEX128_SAMPLES])
def test_forced_implementation_matches_oracle_and_reference(qualified_name):
    samples = find_samples(qualified_name)
    assert samples, f"No sample selects {qualified_name}. Add one that it supports to EXTRA_SAMPLES."
    for op, sample in samples:
        assert_implementation_matches(op, sample, qualified_name.partition(".")[2], baseline_name="reference")


@pytest.mark.parametrize("qualified_name", COMPLEX128_SAMPLES)
def test_complex128_implementation_matches_oracle(qualified_name, x64):
    op, sample = COMPLEX128_SAMPLES[qualified_name]
    arguments = build_arguments(sample, np.complex128)
    function, operands = partition_arguments(op, arguments)
    with force_implementation("accelerator"):
        assert qualified_name in list_selected_implementations(function, operands)
        assert_matches_oracle(op, function(operands), arguments)
