"""Point-to-point communication along a named axis, under `shard_map` or `vmap`."""

from collections.abc import Hashable
from typing import Any

import jax
from jax import Array

from jops import shapes
from jops._checks.casts import cast_fill_value
from jops._checks.guard import GuardedResult
from jops._common.arguments import Int
from jops._common.operands import ArrayLike
from jops._core.dispatch import jit_op
from jops._ops.collectives.communication import exchange_halo, receive_array, shift_array
from jops.shapes._collectives import HaloParams, RecvParams, ShiftParams


def recv[Tree](x: Tree, peer: Int, axis_name: Hashable, *, to: Int | None = None) -> Tree:
    """Receive `x` from the rank `peer`. A rank is the value of `lax.axis_index(axis_name)`.

    By default every rank receives it. If `to` is given, only that rank does, and the others get zeros. All ranks must
    make the same call. `x` may be any pytree, so data whose length is known only at run time can be sent as
    `(buffer, length)`.

    >>> jax.vmap(lambda x: jops.recv(x, 2, "i", to=0), axis_name="i")(jnp.array([10, 11, 12])).tolist()
    [12, 0, 0]
    """
    return _compute_recv(shapes.recv.bind_arguments(x, peer, axis_name, to=to))


def shift[Tree](x: Tree, axis_name: Hashable, offset: Int = 1, *, wrap: bool = False) -> Tree:
    """Shift `x` along `axis_name`: rank `i` receives the `x` of rank `i - offset`.

    With `wrap=True` the ranks form a ring. Otherwise a rank that has no sender gets zeros.

    >>> jax.vmap(lambda x: jops.shift(x, "i"), axis_name="i")(jnp.array([10, 11, 12])).tolist()
    [0, 10, 11]
    """
    return _compute_shift(shapes.shift.bind_arguments(x, axis_name, offset, wrap=wrap))


def halo[Tree](
    x: Tree, before: Int, after: Int, axis: Int, axis_name: Hashable, *, value: ArrayLike = 0, wrap: bool = False
) -> Tree:
    """Extend the local block `x` along `axis` with `before` entries from lower ranks and `after` from higher ranks.

    A halo that is wider than a block includes entries from more distant ranks. With `wrap=True` the ranks form a
    ring. Otherwise the entries beyond the first and the last rank are `value`.

    >>> blocks = jnp.array([[1, 2], [3, 4]])
    >>> jax.vmap(lambda x: jops.halo(x, 1, 1, 0, "i"), axis_name="i")(blocks).tolist()
    [[0, 1, 2, 3], [2, 3, 4, 0]]
    """
    return _compute_halo(shapes.halo.bind_arguments(x, before, after, axis, axis_name, value=value, wrap=wrap))


@jit_op("recv")
def _compute_recv(x: Any, params: RecvParams) -> Any:
    return jax.tree.map(lambda leaf: receive_array(leaf, params.peer, params.axis_name, params.to), x)


@jit_op("shift")
def _compute_shift(x: Any, params: ShiftParams) -> Any:
    return jax.tree.map(lambda leaf: shift_array(leaf, params.axis_name, params.offset, params.wrap), x)


@jit_op("halo")
def _compute_halo(blocks: list[Array], values: list[Array], params: HaloParams) -> GuardedResult:
    def exchange_halos(blocks: list[Array], fill_values: list[Array]) -> Any:
        results = [
            exchange_halo(x, fill_value, params.before, params.after, axis, params.axis_name, params.wrap)
            for x, fill_value, axis in zip(blocks, fill_values, params.axes, strict=True)
        ]
        return params.treedef.unflatten(results)

    casts = [cast_fill_value("value", value, block.dtype) for block, value in zip(blocks, values, strict=True)]
    fill_values = [fill_value for fill_value, _ in casts]
    cast_checks = [cast_check for _, cast_check in casts]
    return GuardedResult(exchange_halos, blocks, fill_values, value=cast_checks)
