"""With the batch sharded over four devices, no collective of a training step is as large as a large operand."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jops
from tests.support import make_data, make_mesh

ROW_COUNT, TOKEN_COUNT, SEGMENT_COUNT, WIDTH = 8, 512, 6, 16
COLLECTIVE_PATTERN = re.compile(r"= (\(.*?\)|\S+) (?:all-gather|all-reduce|all-to-all|collective-permute)[\w-]*\(")

rng = np.random.default_rng(0)
FEATURES = make_data((ROW_COUNT, TOKEN_COUNT, WIDTH)) / 8
LENGTHS = np.int32(rng.multinomial(TOKEN_COUNT - 9, [1 / SEGMENT_COUNT] * SEGMENT_COUNT, ROW_COUNT))
EXPERT_IDS = rng.integers(0, SEGMENT_COUNT, (ROW_COUNT, TOKEN_COUNT), np.int32)


def compute_document_losses(x, lengths):
    losses = x.sum(1)
    weights = jops.segment_cumsum(losses, lengths, reverse=True) / (1 + jops.segments(lengths, len(x)).positions)
    return jops.segment_reduce(losses * weights, lengths, "mean")


def pool_documents(x, lengths):
    pooled = jops.segment_reduce(jops.segment_softmax(x[:, 0], lengths)[:, None] * x, lengths)
    return jops.repeat_interleave(pooled, lengths, 0, size=len(x)) * x


def repack_documents(x, lengths):
    return jops.pack(jnp.tanh(jops.unpack(x, lengths, 128)), lengths, len(x))


def route_to_experts(x, ids):
    order, inverse, lengths = jops.group_by(ids, SEGMENT_COUNT)
    expert_means = jops.segment_reduce(x, segment_ids=ids, num_segments=SEGMENT_COUNT, reduce="mean")
    return jops.repeat_interleave(expert_means, lengths, 0, size=len(x)) * (order + inverse)[:, None] / len(x)


def reduce_over_all_rows(x, lengths):
    """The rows form one packed axis, so segments cross the boundaries between shards."""
    x = x.reshape(-1, WIDTH)
    lengths = lengths.reshape(-1)
    weighted = jops.segment_softmax(x[:, 0], lengths)[:, None] * x
    return sum(jops.segment_reduce(weighted, lengths, reduce) for reduce in ("mean", "max", "var"))


def compute_expert_loads(x, ids):
    x = x.reshape(-1, WIDTH)
    segments = dict(segment_ids=ids.reshape(-1), num_segments=SEGMENT_COUNT)
    return jops.segment_reduce(jops.segment_softmax(x, **segments) * x, **segments)


STEPS = {
    "document losses": (jax.vmap(compute_document_losses), LENGTHS),
    "pooling": (jax.vmap(pool_documents), LENGTHS),
    "repacking": (jax.vmap(repack_documents), LENGTHS),
    "routing": (jax.vmap(route_to_experts), EXPERT_IDS),
    "one packed axis": (reduce_over_all_rows, LENGTHS),
    "expert loads": (compute_expert_loads, EXPERT_IDS),
}


def get_largest_collective_size(compiled):
    # Only a failed check runs its branch, which gathers the invalid argument for the error message.
    result_types = COLLECTIVE_PATTERN.findall(re.sub(r".*/cond/branch_0_fun/.*", "", compiled.as_text()))
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(result_types))
    return max(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)


def shard_rows(mesh_kind, *arrays):
    return jax.device_put(arrays, NamedSharding(make_mesh(mesh_kind, d=4), PartitionSpec("d")))


@pytest.mark.usefixtures("skip_llvm_optimization")
@pytest.mark.parametrize("mesh_kind, is_checked", [("Auto", False), ("Explicit", True)])
@pytest.mark.parametrize("name", STEPS)
def test_step_communicates_less_than_one_value_per_token(name, mesh_kind, is_checked):
    function, index = STEPS[name]
    step = jax.value_and_grad(lambda x, index: jnp.sum(function(x, index) ** 2))
    step = jax.jit(jops.checked(step) if is_checked else step)
    operands = shard_rows(mesh_kind, FEATURES, index)
    compiled = step.lower(*operands).compile()
    assert get_largest_collective_size(compiled) < ROW_COUNT * TOKEN_COUNT
    results = jax.tree.leaves(compiled(*operands)), jax.tree.leaves(step(FEATURES, index))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * np.max(abs(np.float32(expected))))


def test_gather_of_whole_operand_is_detected():
    compiled = jax.jit(lambda x: jnp.sort(x.reshape(-1))).lower(*shard_rows("Auto", FEATURES)).compile()
    assert get_largest_collective_size(compiled) == FEATURES.size
