"""The lowering of an assertion: a conditional that, on failure, calls the host to raise or log an error.

The error payload holds, for each assertion, its `ok` mask and then the values that its message shows. Every array has
a leading axis for each enclosing `vmap`, of size 1 if it is not batched.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback
from jax.sharding import PartitionSpec

from jops._checks.control_flow import is_uniform_control_flow
from jops._common.indexing import expand_trailing_dims
from jops._core.jax_internals import LoweringTarget
from jops.errors import ArgumentError

_INACTIVE_ELEMENT_HINT = (
    " vmap also evaluates a branch or a loop body for the elements that skip it. If that is the cause, "
    'trace under jops.checks("poison"), or put jops.checked inside the vmap.'
)


class FailedCheck(ArgumentError):
    """Raised in the host callback. JAX passes on only its text."""


class MessageSpec(NamedTuple):
    argument_name: str
    message: str | Callable[..., str]
    value_count: int


@dataclass(frozen=True)
class ErrorSpec:
    """The static part of an op's error: how to turn its payload into a message."""

    op_name: str
    messages: tuple[MessageSpec, ...]

    def split_payload(self, payload: Sequence[Any]) -> Iterator[tuple[MessageSpec, Any, list[Any]]]:
        """For each assertion: its message, its `ok` mask and its values."""
        remaining = iter(payload)
        for spec in self.messages:
            yield spec, next(remaining), list(islice(remaining, spec.value_count))

    def format_error(self, ok: np.ndarray, payload: Sequence[np.ndarray], shard_name: str) -> str:
        batch_index = _find_first_failure(ok)
        assertions = self.split_payload([_index_broadcast(x, batch_index) for x in payload])
        spec, mask, values = next(entry for entry in assertions if not entry[1].all())
        failing_values = [_index_broadcast(value, _find_first_failure(mask)) for value in values]
        if isinstance(spec.message, str):
            message = spec.message.format(*map(str, failing_values))
        else:
            message = spec.message(*failing_values)

        locations = []
        if batch_index:
            locations.append(f"in element {', '.join(map(str, batch_index))} of a vmap")
        if shard_name:
            locations.append(f"on shard {shard_name}")
        location = f" The check failed {', '.join(locations)}." if locations else ""
        return f"{self.op_name}: {message}{location}{_INACTIVE_ELEMENT_HINT if batch_index else ''}"

    def make_unsupported_error(self, program_kind: str) -> ArgumentError:
        argument_names = " and ".join(dict.fromkeys(spec.argument_name for spec in self.messages))
        return ArgumentError(
            f"{self.op_name}: the run-time check of {argument_names} needs a host callback, which {program_kind} "
            'cannot contain. Wrap the function in jops.checked to get a flag, trace it under jops.checks("poison"), '
            "or pass check=False if the op has that parameter."
        )


# On the host


def _find_first_failure(ok: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmin(ok), ok.shape)))


def _index_broadcast(x: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
    """Index the leading axes of `x`, as if those of size 1 were broadcast."""
    return x[tuple(min(i, size - 1) for i, size in zip(index, x.shape, strict=False))]


def _raise_or_log_error(message: str, should_raise: bool) -> None:
    if should_raise:
        raise FailedCheck(message)
    logging.getLogger("jops").error("%s Its result is poisoned.", message)


def _report_failure(error_spec: ErrorSpec, axis_sizes: dict[Any, int], should_raise: bool, *arrays: Any) -> None:
    """`arrays` are the shard indices, `ok` and the payload, each with a leading axis over the shards that report."""
    shard_indices, ok, *payload = map(np.asarray, arrays)
    failed = _find_first_failure(ok)[0]
    coordinates = np.unravel_index(shard_indices[failed], tuple(axis_sizes.values())) if axis_sizes else ()
    shard_name = ", ".join(f"{name}={index}" for name, index in zip(axis_sizes, coordinates, strict=True))
    _raise_or_log_error(error_spec.format_error(ok[failed], [x[failed] for x in payload], shard_name), should_raise)


# On the device


def _mask_first_failure(ok: Array) -> Array:
    """A mask that is true only at the first false element of `ok`."""
    flat_indices = jnp.zeros(ok.shape, np.uint32)
    for axis, size in enumerate(ok.shape):
        flat_indices = flat_indices * np.uint32(size) + lax.broadcasted_iota(np.uint32, ok.shape, axis)
    return flat_indices == jnp.min(jnp.where(ok, np.uint32(2**32 - 1), flat_indices))


def _select_first_failure(error_spec: ErrorSpec, ok: Array, payload: Sequence[Array]) -> list[Array]:
    """Reduce the payload to its first failure. Masked sums do that without gathering a sharded array."""
    is_failed_element = _mask_first_failure(ok)
    selected = []
    for _, mask, values in error_spec.split_payload(payload):
        mask = mask | ~expand_trailing_dims(is_failed_element, 0, mask.ndim)
        is_first_failure = _mask_first_failure(mask)
        selected.append(jnp.all(mask, keepdims=True))
        for value in values:
            masked = jnp.where(expand_trailing_dims(is_first_failure, 0, value.ndim), value, 0)
            selected.append(jnp.sum(masked, range(mask.ndim), value.dtype, keepdims=True))
    return selected


def _emit_callback(target: LoweringTarget, callback: Callable[..., None], arrays: Sequence[Array]) -> None:
    """Call `callback` from every device. A partitioned program would otherwise call it from only one."""

    def call_host(*arrays: Array) -> None:
        io_callback(callback, None, *arrays)

    auto_axes = set(target.mesh.axis_names) - set(target.manual_axes)
    if auto_axes and (target.manual_axes or target.mesh.size > 1):
        mesh = None if target.manual_axes else target.mesh
        jax.shard_map(call_host, mesh=mesh, in_specs=PartitionSpec(), out_specs=None, axis_names=auto_axes)(*arrays)
    else:
        call_host(*arrays)


def raise_on_failure(target: LoweringTarget, ok: Array, *payload: Array, error_spec: ErrorSpec | None) -> Array:
    """Return `ok`, after raising or logging an error if any element is false. Without `error_spec`, do nothing."""
    if error_spec is None or ok.size == 0:
        return ok
    if not target.supports_callbacks:
        program_kind = "an exported module" if target.is_export else "a program for a compile-only device"
        raise error_spec.make_unsupported_error(program_kind)

    # A device that raises alone leaves the others waiting in their next collective, so all raise or none does.
    manual_axes = target.manual_axes
    axis_sizes = {name: target.mesh.shape[name] for name in manual_axes}
    has_several_shards = math.prod(axis_sizes.values()) > 1
    should_raise = not has_several_shards or is_uniform_control_flow()
    raises_on_all_shards = should_raise and has_several_shards

    def handle_failure() -> None:
        selected = _select_first_failure(error_spec, ok, payload) if target.mesh.size > 1 else payload
        shard_index = lax.axis_index(manual_axes) if manual_axes else jnp.zeros((), np.int32)
        arrays = [shard_index, ok, *selected]
        arrays = [lax.all_gather(x, manual_axes) if raises_on_all_shards else x[None] for x in arrays]
        _emit_callback(target, partial(_report_failure, error_spec, axis_sizes, should_raise), arrays)

    all_ok = lax.pmin(jnp.all(ok), manual_axes) if raises_on_all_shards else jnp.all(ok)
    lax.cond(all_ok, lambda: None, handle_failure)
    # On a CPU nothing runs after the error, so a constant lets XLA remove the poison. An accelerator may continue.
    return ok | True if should_raise and target.is_cpu else ok
