"""Every op against its oracle and its shape rule, eagerly and under JAX's transformations."""

import inspect
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.test_util import check_grads

import jops
from jops._core.config import force_implementation
from tests.support import (
    TRACEABLE_OPS,
    apply_shape_rule,
    assert_matches_oracle,
    assert_trees_equal,
    build_arguments,
    compute_expected,
    get_traceable_names,
    make_mesh,
    parametrize_cases,
    partition_arguments,
    perturb_arguments,
    stack_arguments,
)
from tests.table import COLLECTIVES, DTYPE, DTYPES, MOVE_ONLY_DTYPES, OPS, TABLE, ArraySpec

DTYPE_GENERIC_OPS = [
    op for op in OPS if any(isinstance(value, ArraySpec) or value is DTYPE for value in OPS[op].samples[0].values())
]

NONLINEAR_REDUCTIONS = ("prod", "max", "min", "var", "std", "logsumexp")

DATA_OPS = {op: OPS[op] for op in DTYPE_GENERIC_OPS if op not in ("eye", "empty")}


def is_linear(op, case):
    return OPS[op].is_linear and case.get("reduce") not in (*NONLINEAR_REDUCTIONS, "argmin")


def is_nonlinear(op, case):
    return not is_linear(op, case) and case.get("reduce") != "argmin"


@pytest.mark.quick
def test_table_covers_every_op():
    public = {name for name, value in vars(jops).items() if inspect.isfunction(value)}
    assert public == {*TABLE, *COLLECTIVES, "explain", "from_sequences", "checked", "checks"}


@pytest.mark.parametrize("op", [*TABLE, *COLLECTIVES])
def test_shape_rule_has_signature_of_op(op):
    def list_parameters(function):
        parameters = inspect.signature(function).parameters.values()
        return [
            (parameter.name, parameter.kind, parameter.default) for parameter in parameters if parameter.name != "key"
        ]

    assert list_parameters(getattr(jops.shapes, op).bind_arguments) == list_parameters(getattr(jops, op))


@pytest.mark.quick
@parametrize_cases("samples")
def test_eager_and_jitted_calls_match_oracle(op, case, implementation):
    arguments = build_arguments(case)
    function, traced = partition_arguments(op, arguments)
    assert_matches_oracle(op, function(traced), arguments)
    assert_matches_oracle(op, jax.jit(function)(traced), arguments)


@pytest.mark.quick
@parametrize_cases("samples")
def test_shape_rule_matches_result(op, case):
    arguments = build_arguments(case)
    function, traced = partition_arguments(op, arguments)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced)
    assert apply_shape_rule(op, arguments) == apply_shape_rule(op, arguments | types)
    expected = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), apply_shape_rule(op, arguments))
    assert_trees_equal(jax.tree.map(np.zeros_like, function(traced)), expected)


@pytest.mark.parametrize("dtype", DTYPES + MOVE_ONLY_DTYPES, ids=str)
@pytest.mark.parametrize("op", DTYPE_GENERIC_OPS)
def test_every_dtype_matches_oracle(op, dtype, x64):
    arguments = build_arguments(OPS[op].samples[0], dtype)
    if op == "segment_softmax" and dtype.kind == "c":
        with pytest.raises(jops.errors.DTypeError, match="no order"):
            jops.segment_softmax(**arguments)
        return
    assert_matches_oracle(op, getattr(jops, op)(**arguments), arguments)


def make_special_floats(case, dtype):
    """The arguments as raw bits, and as floats: NaNs with payloads, both zeros, a subnormal and the infinities."""
    unsigned_dtype = np.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}")
    all_ones = np.iinfo(unsigned_dtype).max
    sign_bit = (all_ones >> 1) + 1
    infinities = np.array([np.inf, -np.inf], dtype).view(unsigned_dtype)
    special_bits = np.array([all_ones, all_ones - 1, all_ones >> 1, 0, sign_bit, 1, *infinities], unsigned_dtype)
    arguments = build_arguments(case, unsigned_dtype)
    bits = {name: special_bits[x] for name, x in arguments.items() if getattr(x, "dtype", None) == unsigned_dtype}
    floats = {name: x.view(jnp.dtype(dtype)) for name, x in bits.items()}
    return unsigned_dtype, arguments | bits, arguments | floats


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float32"])
@pytest.mark.parametrize("op", [op for op in DATA_OPS if OPS[op].is_data_movement])
def test_data_movement_is_bit_exact(op, dtype, implementation):
    unsigned_dtype, bit_arguments, floats = make_special_floats(OPS[op].samples[0], dtype)
    assert_trees_equal(
        np.asarray(getattr(jops, op)(**floats)).view(unsigned_dtype), compute_expected(op, bit_arguments)
    )


@pytest.mark.parametrize("op", [op for op in DATA_OPS if OPS[op].is_data_movement])
def test_data_movement_is_bit_exact_on_mesh_and_after_export(op):
    unsigned_dtype, bit_arguments, floats = make_special_floats(OPS[op].samples[0], "bfloat16")
    function, traced = partition_arguments(op, floats)
    program = jax.jit(jops.checked(function))
    replicated = jax.NamedSharding(make_mesh("Auto", d=4), jax.P())
    for result, _ in program(jax.device_put(traced, replicated)), jax.export.export(program)(traced).call(traced):
        assert_trees_equal(np.asarray(result).view(unsigned_dtype), compute_expected(op, bit_arguments))


@pytest.mark.parametrize("op", TRACEABLE_OPS)
def test_perturbed_arguments_are_distinct(op):
    """Otherwise the batching tests would pass with permuted batch elements."""
    sample = TABLE[op].samples[0]
    batch_elements = [perturb_arguments(sample, variant) for variant in range(4)]
    for name in get_traceable_names(sample):
        assert len({element[name].tobytes() for element in batch_elements}) == 4, name
    assert len({jax.tree.leaves(compute_expected(op, element))[0].tobytes() for element in batch_elements}) == 4


@parametrize_cases("samples", where=lambda op, case: get_traceable_names(case))
def test_vmap_matches_oracle(op, case, implementation):
    """Map over all traced arguments and, for the first sample, over each one separately."""
    arguments = build_arguments(case)
    other_arguments = perturb_arguments(case, 1)
    function, traced = partition_arguments(op, arguments)
    single_names = [[name] for name in traced] if case is TABLE[op].samples[0] and len(traced) > 1 else []
    for names in [list(traced), *single_names]:
        batch = stack_arguments([arguments, other_arguments], names, -1)
        result = jax.vmap(lambda values: function(traced | values), -1)(batch)
        assert_matches_oracle(op, jax.tree.map(lambda x: x[0], result), arguments)
        assert_matches_oracle(
            op, jax.tree.map(lambda x: x[1], result), arguments | {name: other_arguments[name] for name in names}
        )


@pytest.mark.parametrize("op", TABLE)
@pytest.mark.usefixtures("skip_llvm_optimization")
def test_scan_over_nested_vmap_matches_oracle(op):
    batch_elements = [perturb_arguments(TABLE[op].samples[0], variant) for variant in range(4)]
    function, traced = partition_arguments(op, batch_elements[0])
    variants = np.array([[[0, 1], [2, 3], [1, 3]], [[3, 2], [0, 0], [2, 1]]])
    batch = jax.tree.map(lambda x: x[variants], stack_arguments(batch_elements, traced))
    nested = jax.vmap(jax.vmap(function, axis_size=2), axis_size=3)
    _, result = jax.device_get(jax.lax.scan(lambda _, values: (None, nested(values)), None, batch, length=2))
    for index, variant in np.ndenumerate(variants):
        assert_matches_oracle(op, jax.tree.map(itemgetter(index), result), batch_elements[variant])


@pytest.mark.parametrize("op", TABLE)
@pytest.mark.usefixtures("skip_llvm_optimization")
def test_x64_setting_is_captured_at_call(op, implementation):
    """The program is lowered after the `enable_x64` context has exited."""
    arguments = build_arguments(TABLE[op].samples[0])
    function, traced = partition_arguments(op, arguments)

    def call_with_x64(values):
        with jax.enable_x64():
            return function(values)

    result = jax.jit(call_with_x64)(traced)
    with jax.enable_x64():
        assert_matches_oracle(op, result, arguments)
        result_without_x64 = jax.jit(jax.enable_x64(False)(function))(traced)
    assert_matches_oracle(op, result_without_x64, arguments)


@parametrize_cases("samples")
@pytest.mark.usefixtures("skip_llvm_optimization")
def test_op_supports_strict_promotion(op, case):
    arguments = build_arguments(case)
    function, traced = partition_arguments(op, arguments)
    floats = {name: value for name, value in traced.items() if value.dtype == np.float32}

    def compute_result_and_gradient(floats, traced):
        result = function(traced)
        if not floats or not jnp.issubdtype(jax.tree.leaves(result)[0].dtype, jnp.inexact):
            return result, None
        return result, jax.vjp(lambda floats: function(traced | floats), floats)[1](result)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        batch = jax.tree.map(lambda x: x[None], (floats, traced))
        result, _ = jax.jit(jax.vmap(compute_result_and_gradient, axis_size=1))(*batch)
        with force_implementation("accelerator"):
            jax.jit(compute_result_and_gradient).lower(floats, traced)
    assert_matches_oracle(op, jax.tree.map(lambda x: x[0], result), arguments)


@pytest.mark.parametrize("op", TABLE)
@pytest.mark.usefixtures("skip_llvm_optimization")
def test_op_matches_oracle_with_jit_disabled(op):
    arguments = build_arguments(TABLE[op].samples[0])
    with jax.disable_jit():
        result = getattr(jops, op)(**arguments)
    assert_matches_oracle(op, result, arguments)


@parametrize_cases(
    "samples",
    DATA_OPS,
    where=lambda op, case: any(isinstance(value, ArraySpec) for value in case.values()) and is_linear(op, case),
)
@pytest.mark.usefixtures("skip_llvm_optimization")
def test_linear_derivatives_match_oracle(op, case, implementation):
    """These ops are linear in their data, so the oracle gives the derivative too."""
    arguments = build_arguments(case)
    other_arguments = build_arguments(case, seed=1)
    function, traced = partition_arguments(op, arguments)
    primals = {name: arguments[name] for name in case if isinstance(case[name], ArraySpec)}
    tangents = {name: other_arguments[name] for name in primals}

    def apply_op(values):
        return function(traced | values)

    def apply_linear_oracle(values):
        zeros = jax.tree.map(np.zeros_like, values)
        return compute_expected(op, arguments | values) - compute_expected(op, arguments | zeros)

    def apply_oracle_transpose(weights):
        """The oracle's transpose, one input element at a time."""
        flat, unravel = ravel_pytree(primals)
        basis = [jax.device_get(unravel(row)) for row in np.eye(len(flat), dtype=np.float32)]
        return unravel(np.array([np.vdot(apply_linear_oracle(vector), weights) for vector in basis], np.float32))

    @jax.jit
    def compute_derivatives(primals, tangents):
        gradient = jax.grad(lambda values: jnp.sum(apply_op(values) ** 2) / 2)
        compute_reverse_hvp = jax.grad(lambda x: jnp.vdot(ravel_pytree(gradient(x))[0], ravel_pytree(tangents)[0]))
        return (
            jax.jvp(apply_op, (primals,), (tangents,))[1],
            *jax.jvp(gradient, (primals,), (tangents,)),
            compute_reverse_hvp(primals),
            jax.linear_transpose(apply_op, primals)(apply_op(primals))[0],
        )

    tangent, gradient, forward_hvp, reverse_hvp, transposed = compute_derivatives(primals, tangents)
    assert_trees_equal(tangent, np.asarray(apply_linear_oracle(tangents)), exact=False)
    assert_trees_equal(gradient, apply_oracle_transpose(compute_expected(op, arguments)), exact=False)
    assert_trees_equal(forward_hvp, apply_oracle_transpose(apply_linear_oracle(tangents)), exact=False)
    assert_trees_equal((reverse_hvp, transposed), (forward_hvp, gradient), exact=False)


@pytest.mark.quick
@pytest.mark.parametrize(
    "op", [op for op in DATA_OPS if len(partition_arguments(op, build_arguments(OPS[op].samples[0]))[1]) > 1]
)
@pytest.mark.usefixtures("skip_llvm_optimization")
def test_gradient_of_vmap_sums_over_unbatched_operand(op, implementation):
    case = OPS[op].samples[0]
    arguments = build_arguments(case)
    function, traced = partition_arguments(op, arguments)
    shared = "source" if op == "set" else next(iter(traced))
    for name in {*traced} - {shared}:
        values = np.stack([traced[name], perturb_arguments(case, 1)[name]])

        def compute_loss(x, value, name=name):
            return jnp.sum(function(traced | {shared: x, name: value}) ** 2)

        batched_gradient = jax.grad(lambda x, values=values: jax.vmap(compute_loss, (None, 0))(x, values).sum())(
            traced[shared]
        )
        assert_trees_equal(batched_gradient, sum(jax.grad(compute_loss)(traced[shared], value) for value in values))


@parametrize_cases("samples", DATA_OPS, where=is_nonlinear)
@pytest.mark.usefixtures("skip_llvm_optimization")
def test_nonlinear_derivatives_match_finite_differences(op, case, implementation, x64):
    arguments = build_arguments(case, np.float64)
    # Finite differences are undefined at ties; `test_conditioning.py` covers those.
    arguments["x"] += np.random.default_rng(0).random(arguments["x"].shape)
    function, traced = partition_arguments(op, arguments)
    check_grads(jax.jit(lambda x: function(traced | {"x": x})), [traced["x"]], order=2, eps=1e-6, atol=1e-4, rtol=1e-4)


@parametrize_cases("samples", DATA_OPS, where=lambda op, case: is_nonlinear(op, case) and case["x"].shape != (0,))
def test_nonlinear_op_has_no_transpose(op, case):
    function, traced = partition_arguments(op, build_arguments(case))
    # JAX rejects some of the primitives around an op first, each in its own way.
    with pytest.raises((RuntimeError, AssertionError)):
        jax.linear_transpose(lambda x: function(traced | {"x": x}), traced["x"])(function(traced))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("op", [op for op in DATA_OPS if OPS[op].is_data_movement])
def test_key_arrays_are_moved_word_by_word(op, impl):
    case = OPS[op].samples[0]
    words = len(jax.random.key_data(jax.random.key(0, impl=impl)))
    word_arguments = [build_arguments(case, np.uint32, seed) for seed in range(words)]
    names = [name for name in case if isinstance(case[name], ArraySpec)]
    keys = {
        name: jax.random.wrap_key_data(x, impl=impl) for name, x in stack_arguments(word_arguments, names, -1).items()
    }
    for call in (getattr(jops, op), lambda **arguments: jax.jit(partition_arguments(op, arguments)[0])(keys)):
        result = call(**word_arguments[0] | keys)
        assert apply_shape_rule(op, word_arguments[0] | keys) == jax.ShapeDtypeStruct(
            result.shape, keys[names[0]].dtype
        )
        assert_trees_equal(
            jax.random.key_data(result), np.stack([compute_expected(op, word) for word in word_arguments], -1)
        )


def test_key_arrays_are_padded_and_shifted_with_zero_words():
    keys = jax.random.split(jax.random.key(1), 3)
    words = jax.random.key_data(keys).tolist()
    assert jax.random.key_data(jops.pad_to(keys, 4)).tolist() == [*words, [0, 0]]
    shifted, counts = jax.vmap(lambda *x: jops.shift(x, "i"), axis_name="i")(keys, jnp.arange(3))
    assert jax.random.key_data(shifted).tolist() == [[0, 0], *words[:2]] and counts.tolist() == [0, 0, 1]
    for call in (lambda: jops.pad_to(keys, 4, 1), lambda: jops.rolling(keys, 0, 2)):
        with pytest.raises(jops.errors.DTypeError, match="key"):
            call()
