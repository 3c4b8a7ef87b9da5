"""Which implementation an op selects, shown on an op whose implementations return different numbers."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jops._core.bound_arguments import ShapeDtype
from jops._core.config import force_implementation
from jops._core.op import Op
from jops._core.registry import register_implementation
from tests.support import cpu_only, list_selected_implementations, make_mesh

REFERENCE, PARTITIONABLE, UNPARTITIONED, CPU = range(4)


@dataclass(frozen=True)
class Probe(Op):
    def abstract_eval(self, x):
        return ShapeDtype(x.shape, x.dtype)

    def compute_reference(self, x):
        return jnp.full_like(x, REFERENCE)


@register_implementation(
    Probe, platform="accelerator", requires_unpartitioned=True, is_faster=lambda op, x: x.size >= 8
)
def fill_unpartitioned(op, x):
    return jnp.full_like(x, UNPARTITIONED)


@register_implementation(Probe, platform="accelerator", is_faster=lambda op, x: x.size >= 4)
def fill_partitionable(op, x):
    return jnp.full_like(x, PARTITIONABLE)


@register_implementation(
    Probe, platform="cpu", supports=lambda op, x: x.ndim == 1, is_faster=lambda op, x: x.size >= 16
)
def fill_on_cpu(op, x):
    return jnp.full_like(x, CPU)


@cpu_only
@pytest.mark.parametrize(
    "forced_name, shape, expected",
    [
        (None, (2,), REFERENCE),
        (None, (4,), PARTITIONABLE),
        (None, (8,), UNPARTITIONED),
        (None, (16,), CPU),
        (None, (4, 4), UNPARTITIONED),
        ("accelerator", (16,), UNPARTITIONED),
        ("reference", (16,), REFERENCE),
        ("fill_on_cpu", (2,), CPU),
        ("fill_on_cpu", (1, 2), REFERENCE),
    ],
)
def test_first_applicable_implementation_is_selected(forced_name, shape, expected):
    with force_implementation(forced_name):
        assert Probe()(np.zeros(shape, np.int32)).max() == expected
        assert jax.vmap(Probe())(np.zeros((3, *shape), np.int32)).max() == expected


def test_partitioned_program_selects_partitionable_implementation():
    x = jax.device_put(np.zeros(16, np.int32), jax.NamedSharding(make_mesh("Auto", d=4), jax.P("d")))
    assert list_selected_implementations(Probe(), x) == {"Probe.fill_partitionable"}


def test_shard_map_selects_cpu_implementation():
    mapped = jax.shard_map(Probe(), mesh=make_mesh("Auto", d=4), in_specs=jax.P("d"), out_specs=jax.P("d"))
    assert jax.jit(mapped)(np.zeros(64, np.int32)).max() == CPU
