"""`Op`, and the one JAX primitive that all ops share.

An op is a frozen dataclass: its fields are static parameters, and calling it binds the primitive to its operands.
It stays a single equation under `vmap` and differentiation, and selects an implementation only when it is lowered,
once the platform and the devices are known. XLA then sees ordinary operations, and fuses them as usual.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jops._common.dtypes import get_accumulation_dtype, get_dtype_kind, is_inexact
from jops._common.sizes import Shape, is_provably_true, is_symbolic
from jops._core.bits import apply_bit_exact
from jops._core.bound_arguments import ShapeDtype, is_shape_dtype
from jops._core.config import TraceConfig
from jops._core.jax_internals import LoweringTarget, register_lowering
from jops._core.primitive import create_primitive
from jops._core.registry import Capabilities, run_implementation
from jops._core.sharding import unify_varying_axes


@dataclass(frozen=True)
class Op:
    """The base class of ops. A subclass defines at least `abstract_eval` and `compute_reference`.

    Attributes:
        linear_operand_count: The op is jointly linear in this many leading operands.
        is_data_movement: The op only copies elements, so it may run on their bits.
        supports_batch_dims: Its implementations accept the same leading batch axes on all operands and results.
    """

    linear_operand_count: ClassVar[int] = 0
    is_data_movement: ClassVar[bool] = False
    supports_batch_dims: ClassVar[bool] = False

    def __call__(self, *operands: Any) -> Any:
        results = _op_p.bind(*unify_varying_axes(operands), op=self, config=TraceConfig.get_current())
        return results[0] if len(results) == 1 else results

    def abstract_eval(self, *operands: Any) -> Any:
        """The `ShapeDtype` of the result, or a tuple of them if there are several results."""
        raise NotImplementedError

    def compute_reference(self, *operands: Any) -> Any:
        """The definition: the shortest formula that is correct on every platform, shape and sharding."""
        raise NotImplementedError

    def compute_jvp(self, operands: Sequence[Array], tangents: Sequence[Array | None]) -> Array:
        """The tangent of the result. A tangent of `None` is zero."""
        count = self.linear_operand_count
        if any(tangent is not None for tangent in tangents[count:]):
            return compute_jvp_by_autodiff(self.compute_reference, operands, tangents)
        linear_pairs = zip(operands[:count], tangents[:count], strict=True)
        linear_tangents = [jnp.zeros_like(x) if tangent is None else tangent for x, tangent in linear_pairs]
        return self(*linear_tangents, *operands[count:])

    def get_transpose_op(self, *operands: Any) -> "Op":
        """The transpose with respect to the first operand. It takes the same nonlinear operands."""
        raise NotImplementedError

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        """The cotangent of one linear operand. Linear operands are abstract: they have only a shape and a dtype."""
        transpose = self.get_transpose_op(*operands)
        fill_values = [jnp.zeros((), cotangent.dtype)] * (transpose.linear_operand_count - 1)
        return transpose(cotangent, *fill_values, *operands[self.linear_operand_count :])

    def get_batched_op(self, is_batched: tuple[bool, ...]) -> "tuple[Op, int] | None":
        """An op that accepts a leading batch axis on these operands, and the batch axis of its result.

        With `None`, the implementation is mapped by `jax.vmap`.
        """
        return None

    def with_batch_size(self, batch_size: int) -> Self:
        """This op as one element of a batch that `jax.vmap` maps its implementation over."""
        return self


@dataclass(frozen=True)
class AxisOp(Op):
    """An op along `axis` of its linear operands. All axes before it are batch axes."""

    axis: int

    def get_batched_op(self, is_batched: tuple[bool, ...]) -> tuple[Op, int] | None:
        count = self.linear_operand_count
        if all(is_batched[:count]) and not any(is_batched[count:]):
            return replace(self, axis=self.axis + 1), 0
        return None


@dataclass(frozen=True)
class BatchSizeAwareOp(Op):
    """An op whose implementations depend on the total size of the enclosing `vmap`s."""

    batch_size: int = field(default=1, kw_only=True)

    def with_batch_size(self, batch_size: int) -> Self:
        return replace(self, batch_size=self.batch_size * batch_size)


def compute_jvp_by_autodiff(
    function: Callable[..., Array], operands: Sequence[Array], tangents: Sequence[Array | None]
) -> Array:
    nonzero_tangents = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}

    def apply_to_perturbed(perturbed: dict[int, Array]) -> Array:
        return function(*(perturbed.get(index, x) for index, x in enumerate(operands)))

    primals = {index: operands[index] for index in nonzero_tangents}
    return jax.jvp(apply_to_perturbed, [primals], [nonzero_tangents])[1]


# Batching


@dataclass(frozen=True)
class _BatchedOp(Op):
    """`inner`, mapped over the leading axis of the operands for which `is_batched` is true."""

    inner: Op
    is_batched: tuple[bool, ...]

    @property
    def in_axes(self) -> tuple[int | None, ...]:
        return tuple(0 if is_batched else None for is_batched in self.is_batched)

    def get_batch_size(self, operands: Sequence[Any]) -> int:
        return operands[self.is_batched.index(True)].shape[0]

    def get_element_types(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        pairs = zip(operands, self.is_batched, strict=False)
        return [jax.ShapeDtypeStruct(x.shape[1:] if is_batched else x.shape, x.dtype) for x, is_batched in pairs]

    def abstract_eval(self, *operands: Any) -> Any:
        batch_size = self.get_batch_size(operands)
        element_types = _list_out_types(self.inner, self.get_element_types(operands))
        return tuple(ShapeDtype((batch_size, *shape), dtype) for shape, dtype in element_types)

    def compute_jvp(self, operands: Sequence[Array], tangents: Sequence[Array | None]) -> Array:
        return jax.vmap(self.inner.compute_jvp, (self.in_axes, self.in_axes))(tuple(operands), tuple(tangents))

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        count = _get_innermost_op(self).linear_operand_count
        element_types = self.get_element_types(operands[:count])
        nonlinear_operands = operands[count:]

        def transpose_element(cotangent: Array, *nonlinear_operands: Array) -> Array:
            return self.inner.transpose_operand(cotangent, operand_index, *element_types, *nonlinear_operands)

        transpose_batch = jax.vmap(transpose_element, (0, *self.in_axes[count:]))
        if self.is_batched[operand_index]:
            return transpose_batch(cotangent, *nonlinear_operands)

        # The batch shares this operand, so its cotangent is a sum over the batch.
        shared = operands[operand_index]
        cotangent = cotangent.astype(get_accumulation_dtype(cotangent.dtype))
        if not shared.shape or is_provably_true(lambda: math.prod(shared.shape) <= math.prod(cotangent.shape[1:])):
            return jnp.sum(transpose_batch(cotangent, *nonlinear_operands), 0).astype(shared.dtype)
        transpose = _SharedOperandTranspose(self, operand_index, tuple(x.shape for x in operands[:count]))
        return transpose(cotangent, *nonlinear_operands).astype(shared.dtype)

    def with_batch_size(self, batch_size: int) -> Self:
        return replace(self, inner=self.inner.with_batch_size(batch_size))


@dataclass(frozen=True)
class _SharedOperandTranspose(Op):
    """(cotangent, *nonlinear_operands): the cotangent of a large operand that a batch shares.

    A cotangent for each batch element would take too much memory. JAX transposes a batched gather from a shared
    array into a single scatter, so this differentiates the implementation.
    """

    batched_op: Op
    operand_index: int
    linear_operand_shapes: tuple[Shape, ...]
    linear_operand_count = 1

    def make_linear_operands(self, shared: Array) -> list[Array]:
        """`shared` at `operand_index`, and zeros for the other linear operands."""
        shapes = enumerate(self.linear_operand_shapes)
        return [shared if index == self.operand_index else jnp.zeros_like(shared, shape=s) for index, s in shapes]

    def abstract_eval(self, cotangent: Any, *nonlinear_operands: Any) -> ShapeDtype:
        return ShapeDtype(self.linear_operand_shapes[self.operand_index], cotangent.dtype)

    def compute_reference(self, cotangent: Array, *nonlinear_operands: Array) -> Array:
        def apply_op(shared: Array) -> Array:
            return _trace_op(Capabilities(), self.batched_op, *self.make_linear_operands(shared), *nonlinear_operands)

        zeros = jnp.zeros_like(cotangent, shape=self.linear_operand_shapes[self.operand_index])
        _, pull_back = jax.vjp(apply_op, zeros)
        return pull_back(cotangent)[0]

    def transpose_operand(self, cotangent: Array, operand_index: int, *operands: Any) -> Array:
        return self.batched_op(*self.make_linear_operands(cotangent), *operands[1:])


def _get_innermost_op(op: Op) -> Op:
    return _get_innermost_op(op.inner) if isinstance(op, _BatchedOp) else op


def _trace_op(capabilities: Capabilities, op: Op, *operands: Array) -> Any:
    if not isinstance(op, _BatchedOp):
        return run_implementation(capabilities, op, *operands)
    batch_size = op.get_batch_size(operands)
    inner = op.inner.with_batch_size(1 if is_symbolic(batch_size) else batch_size)
    return jax.vmap(partial(_trace_op, capabilities, inner), op.in_axes)(*operands)


# The primitive's rules


def _list_out_types(op: Op, operands: Sequence[Any]) -> list[ShapeDtype]:
    out_types = op.abstract_eval(*operands)
    return [out_types] if is_shape_dtype(out_types) else list(out_types)


def _abstract_eval_rule(*avals: Any, op: Op, config: TraceConfig) -> list[Any]:
    with config.apply():
        out_types = _list_out_types(op, avals)
    if not avals:
        return [ShapedArray(shape, dtype) for shape, dtype in out_types]
    # Results take their mesh and their varying axes from the operands.
    out_avals = []
    for shape, dtype in out_types:
        sharding = avals[0].sharding.update(spec=PartitionSpec(*[None] * len(shape)))
        out_avals.append(avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding))
    return out_avals


def _batching_rule(*operands: Array, is_batched: tuple[bool, ...], op: Op, config: TraceConfig) -> tuple[Any, int]:
    if op.supports_batch_dims:
        batch_shape = operands[is_batched.index(True)].shape[:1]
        pairs = zip(operands, is_batched, strict=True)
        broadcast = [x if has_batch_axis else lax.broadcast(x, batch_shape) for x, has_batch_axis in pairs]
        return _op_p.bind(*broadcast, op=op, config=config), 0
    batched_op, out_axis = op.get_batched_op(is_batched) or (_BatchedOp(op, is_batched), 0)
    return _op_p.bind(*operands, op=batched_op, config=config), out_axis


def _jvp_rule(operands: tuple[Array, ...], tangents: tuple[Any, ...], *, op: Op, config: TraceConfig) -> Any:
    results = _op_p.bind(*operands, op=op, config=config)
    nonzero_tangents = [None if type(t) is ad.Zero or not is_inexact(t.dtype) else t for t in tangents]
    if all(tangent is None for tangent in nonzero_tangents) or not is_inexact(results[0].dtype):
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    with config.apply():
        return results, [op.compute_jvp(unify_varying_axes(operands), nonzero_tangents)]


def _transpose_rule(cotangents: list[Any], *operands: Any, op: Op, config: TraceConfig) -> list[Any]:
    operand_cotangents: list[Any] = [None] * len(operands)
    if type(cotangents[0]) is ad.Zero:
        return operand_cotangents
    innermost = _get_innermost_op(op)
    arguments = [x.aval if ad.is_undefined_primal(x) else x for x in operands]
    for index, operand in enumerate(operands):
        if not ad.is_undefined_primal(operand):
            continue
        if index < innermost.linear_operand_count:
            with config.apply():
                operand_cotangents[index] = op.transpose_operand(cotangents[0], index, *arguments)
        elif is_inexact(operand.aval.dtype):
            raise NotImplementedError(f"{type(innermost).__name__} is not linear, so it has no transpose.")
    return operand_cotangents


def _get_capabilities(target: LoweringTarget) -> Capabilities:
    is_unpartitioned = not (target.is_partitioned or target.has_symbolic_shapes)
    # A loop that writes 4-bit values would unpack the whole array in every iteration.
    dtypes = [aval.dtype for aval in target.out_avals]
    is_sub_byte = any(get_dtype_kind(dtype) != "b" and jax.dtypes.itemsize_bits(dtype) < 8 for dtype in dtypes)
    # An exported module may be called on sharded arrays, so it keeps to the collectives that a CPU supports.
    return Capabilities(
        allows_cpu=target.is_cpu and is_unpartitioned and not is_sub_byte,
        is_unpartitioned=is_unpartitioned and not (target.is_cpu and target.is_export),
        has_float64=target.has_float64,
    )


def _lowering_rule(target: LoweringTarget, *operands: Array, op: Op) -> list[Array]:
    expected_types = [(aval.shape, aval.dtype) for aval in target.out_avals]
    if all(0 in shape for shape, _ in expected_types):
        return [jnp.zeros(shape, dtype) for shape, dtype in expected_types]
    compute = partial(_trace_op, _get_capabilities(target), op)
    is_data_movement = _get_innermost_op(op).is_data_movement
    results = jax.tree.leaves(apply_bit_exact(compute, *operands) if is_data_movement else compute(*operands))
    # The lowering would not notice a wrong type, and would produce wrong values.
    actual_types = [(result.shape, result.dtype) for result in results]
    assert actual_types == expected_types, f"{op} returned {actual_types}; expected {expected_types}"
    return results


_op_p = create_primitive("jops_op", _abstract_eval_rule, _batching_rule)
ad.primitive_jvps[_op_p] = _jvp_rule
ad.primitive_transposes[_op_p] = _transpose_rule
register_lowering(_op_p, _lowering_rule)
