"""The guards that shape rules and `jit_op` give to whoever adds an op."""

import jax.numpy as jnp
import pytest

from jops._checks.guard import GuardedResult
from jops._core.bound_arguments import BoundArguments, ShapeDtype
from jops._core.dispatch import jit_op
from jops._core.shape_rule import shape_rule


def test_shape_rule_sees_values_of_undeclared_arrays():
    @shape_rule()
    def bind_max_length(x):
        return BoundArguments.create(ShapeDtype((int(x.max()),), x.dtype), ())

    assert [bind_max_length(jnp.array([n])).shape for n in (2, 3)] == [(2,), (3,)]


def test_op_function_must_return_declared_type():
    x = jnp.zeros(2)
    bound = BoundArguments.create(ShapeDtype(x.shape, x.dtype), (x,))
    with pytest.raises(AssertionError, match="its rule expected"):
        jit_op("truncate")(lambda x: x[:1])(bound)


def test_op_function_must_have_declared_assertions():
    x = jnp.zeros(2)
    bound = BoundArguments.create(ShapeDtype(x.shape, x.dtype), (x,), runtime_checks=dict(offset=True))
    with pytest.raises(AssertionError, match="ofset"):
        jit_op("copy")(lambda x: GuardedResult.from_value(x, ofset=None))(bound)
    with pytest.raises(AssertionError, match="has no assertions"):
        jit_op("copy")(lambda x: x)(bound)
