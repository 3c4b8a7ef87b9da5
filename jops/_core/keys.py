"""Arrays of typed PRNG keys in ops that only move data. The op is mapped over the uint32 words of the keys."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jops._common.dtypes import is_key_dtype
from jops._core.bound_arguments import ShapeDtype, StaticParams

_WORD_DTYPE = np.dtype(np.uint32)


def _replace_key_dtypes(static: StaticParams) -> StaticParams:
    out_types = [ShapeDtype(t.shape, _WORD_DTYPE) if is_key_dtype(t.dtype) else t for t in static.out_types]
    op_params = static.op_params
    if is_key_dtype(getattr(op_params, "dtype", _WORD_DTYPE)):
        op_params = replace(op_params, dtype=_WORD_DTYPE)
    return static._replace(out_types=tuple(out_types), op_params=op_params)


def apply_to_key_words(function: Callable[..., Any], static: StaticParams, operands: Sequence[Any]) -> Any:
    """Call `function(static, *operands)`, with uint32 words in place of any typed keys that the result is made of."""
    if not any(is_key_dtype(out_type.dtype) for out_type in static.out_types):
        return function(static, *operands)

    leaves, in_tree = jax.tree.flatten(operands)
    keys = {index: x for index, x in enumerate(leaves) if is_key_dtype(getattr(x, "dtype", _WORD_DTYPE))}
    key_impls = {x.dtype: jax.random.key_impl(x) for x in keys.values()}
    out_trees = []

    def apply_to_word(words: dict[int, jax.Array]) -> list[Any]:
        word_operands = jax.tree.unflatten(in_tree, [words.get(index, x) for index, x in enumerate(leaves)])
        results, out_tree = jax.tree.flatten(function(_replace_key_dtypes(static), *word_operands))
        out_trees.append(out_tree)
        return results

    out_axes = [-1 if is_key_dtype(out_type.dtype) else None for out_type in static.out_types]
    results = jax.vmap(apply_to_word, -1, out_axes)(jax.tree.map(jax.random.key_data, keys))
    for index, (_, dtype) in enumerate(static.out_types):
        if is_key_dtype(dtype):
            results[index] = jax.random.wrap_key_data(results[index], impl=key_impls[dtype])
    return jax.tree.unflatten(out_trees[0], results)
