"""Every op exports for every platform, with symbolic sizes and no callback."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jops
from jops.errors import ShapeError
from tests import oracle
from tests.support import (
    COUNT_NAMES,
    apply_shape_rule,
    assert_matches_oracle,
    assert_trees_equal,
    build_arguments,
    partition_arguments,
)
from tests.table import TABLE, ArraySpec

pytestmark = pytest.mark.usefixtures("skip_llvm_optimization")

PLATFORMS = ["cpu", "cuda", "rocm", "tpu"]


def export_and_reload(function, *types):
    exported = export.export(jax.jit(function), platforms=PLATFORMS)(*types)
    assert not re.search(r"custom_call @\w*callback", exported.mlir_module())
    return export.deserialize(exported.serialize())


@pytest.mark.quick
@pytest.mark.parametrize("op", TABLE)
def test_export_with_concrete_sizes(op):
    arguments = build_arguments(TABLE[op].samples[0])
    function, traced = partition_arguments(op, arguments)
    result, ok = export_and_reload(jops.checked(function), traced).call(traced)
    assert_matches_oracle(op, result, arguments)
    assert ok


@pytest.mark.parametrize("op", TABLE)
def test_export_with_symbolic_sizes(op):
    sample = TABLE[op].symbolic
    shape_carrier = jops.shapes.data("shape_carrier", -1, bool)
    (n,) = shape_carrier.shape
    types = {
        name: jax.ShapeDtypeStruct(spec.shape, np.int32 if name in COUNT_NAMES else np.float32)
        if isinstance(spec, ArraySpec)
        else spec
        for name, spec in sample(n).items()
        if isinstance(spec, ArraySpec | np.ndarray | np.generic)
    }

    def call_op(shape_carrier, values):
        return getattr(jops, op)(**sample(shape_carrier.shape[0]) | values)

    assert apply_shape_rule(op, sample(n) | types) == jax.eval_shape(call_op, shape_carrier, types)
    with jops.checks("poison"):
        reloaded = export_and_reload(call_op, shape_carrier, types)
    for size in (1, 2, 7):
        arguments = build_arguments(sample(size))
        assert_matches_oracle(op, reloaded.call(np.zeros(size, bool), partition_arguments(op, arguments)[1]), arguments)


def test_export_gradient_with_symbolic_size():
    gradient = jax.grad(lambda x: jnp.sum(jops.unfold(jops.constant_pad_nd(x, (2, 2)), 0, 4, 2) ** 2))
    reloaded = export_and_reload(gradient, jops.shapes.data("x", -1, "float32"))
    for x in (jnp.arange(1.0), jnp.arange(10.0)):
        assert_trees_equal(reloaded.call(x), gradient(x))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: jops.unfold(x, 0, 400), "unfold: .*x_0.*concrete"),
        (lambda x: jops.rolling(x, 0, x.shape[0]), "rolling: size=x_0 .*concrete"),
        (lambda x: jops.pad_to(x, 64), "pad_to: .*x_0.*concrete"),
    ],
)
def test_error_names_size_that_must_be_concrete(call, message):
    with pytest.raises(ShapeError, match=message):
        jax.eval_shape(call, jops.shapes.data("x", -1, "float32"))


def test_named_inputs_share_a_scope():
    x = jops.shapes.data("a.b", ("batch", None), "int8")
    y = jops.shapes.data("y", ("batch", -1, 3), "int8")
    assert (str(x.shape), str(y.shape)) == ("(batch, a_b_1)", "(batch, y_1, 3)")
    assert jops.shapes.broadcast(x.shape[:1], (1,), y.shape[:1]) == x.shape[:1]
    with pytest.raises(ShapeError, match="data: shape contains -2"):
        jops.shapes.data("x", (-2,), "int8")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("op", TABLE)
def test_accelerator_program_has_no_serial_loop_or_callback(op, platform):
    function, traced = partition_arguments(op, build_arguments(TABLE[op].samples[0]))
    text = jax.jit(jops.checked(function)).trace(traced).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" not in text
    assert "callback" not in text


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: jops.as_strided(x, 2, 1, n - 3),
        lambda x, n: jops.as_strided_scatter(x, 0.0, 2, 1, 1),
        lambda x, n: jops.set(x, None, 2, 1, n),
        lambda x, n: jops.pad_to(x, 2 * n, n, offset=n),
        lambda x, n: jops.repeat_indices([1, 2], size=n),
        lambda x, n: jops.segments([n, 2]).ids,
        lambda x, n: jops.repeat_interleave(x, n, size=n * n + 1),
        lambda x, n: jops.pack(x[None], [2], n),
        lambda x, n: jops.unpack(x, [1, n - 1], n),
        lambda x, n: jops.int_array([n, 3], "uint32"),
        lambda x, n: jops.shape_broadcast([n, 1], [3]),
        lambda x, n: jops.randint(0, 3, 0, n),
        lambda x, n: jops.uniform(0, 3, 0, n),
    ],
)
def test_check_proved_by_symbolic_sizes_exports_without_callback(call):
    reloaded = export_and_reload(lambda x: call(x, x.shape[0]), jops.shapes.data("x", "n + 2", "float32"))
    for x in (jnp.arange(3.0), jnp.arange(7.0)):
        assert_trees_equal(reloaded.call(x), call(x, len(x)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jops.as_strided(x, 1, 1, 5),
        lambda x: jops.repeat_indices([1, 2], size=x.shape[0]),
        lambda x: jops.full(2, x.shape[0], "int8"),
        lambda x: jops.randint(0, 3, 2, x.shape[0]),
    ],
)
def test_check_undecidable_for_symbolic_sizes_raises_at_trace_time(call):
    with pytest.raises(jops.errors.JopsError):
        jax.eval_shape(call, jops.shapes.data("x", -1, "float32"))


def test_module_exported_by_first_release_deserializes():
    reloaded = export.deserialize(bytearray((Path(__file__).parents[1] / "data/segments-0.1.0.bin").read_bytes()))
    result = reloaded.call(np.int32([2, 0, 3]))
    assert isinstance(result, jops.Segments)
    assert_trees_equal(result, oracle.segments(np.int32([2, 0, 3]), 7))
