"""Results recorded from PyTorch and NumPy."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests.support import assert_trees_equal

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "data/peer_cases.jsonl").read_text().splitlines()]


def decode_value(value):
    if not isinstance(value, dict):
        return value
    values = [complex(*v) if isinstance(v, list) else v for v in value["data"]]
    return np.array(values, jnp.dtype(value["dtype"])).reshape(value["shape"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_op_matches_recorded_result(case, x64):
    op = getattr(jops, case["op"])
    arguments = {name: decode_value(value) for name, value in case["args"].items()}
    if case.get("error"):
        with pytest.raises(ValueError, match=case["op"]):
            op(**arguments)
        return
    result = op(**arguments)
    assert_trees_equal(result, decode_value(case["expect"]))
    if "grad" in case:
        weights = np.arange(1, result.size + 1).reshape(result.shape).astype(result.dtype)
        _, pull_back = jax.vjp(lambda x: op(**arguments | {"x": x}), arguments["x"])
        assert_trees_equal(pull_back(weights)[0], decode_value(case["grad"]))
