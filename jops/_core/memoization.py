"""Caches shape-rule results by static arguments and avals, so that repeated eager calls skip validation.

A rule also reads the values of concrete lengths or ids, but only to reject negative ones and those whose maximum or
total is too large. So a cached result also holds for any values within the largest maximum and total accepted so far.
"""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from jops._core.bound_arguments import BoundArguments
from jops.errors import JopsError

_MAX_ENTRIES = 512
_MAX_SEQUENCE_LENGTH = 16
_INDEX_VECTOR_NAMES = ("lengths", "repeats", "segment_ids")
# A rule may specialise on a single count. Beside a longer vector than the maximum, the rule's time is negligible.
_INDEX_VECTOR_LENGTHS = range(2, 2**14)


class _UncacheableError(Exception):
    pass


@dataclass
class _Entry:
    """A result of the rule.

    Attributes:
        bound: The result for abstract arrays.
        array_operands: The index and the parameter name of each operand that is one of the call's array arguments.
        checked_name: The parameter whose index vector the rule validates, if there is one.
        max_value: The largest element that the rule has accepted in that vector.
        max_total: The largest sum that it has accepted.
    """

    bound: BoundArguments
    array_operands: list[tuple[int, str]]
    checked_name: str | None
    max_value: int = -1
    max_total: int = -1


def _make_static_key(value: Any) -> object:
    """A key that distinguishes values that compare equal in Python: 2, 2.0 and True, or 0.0 and -0.0."""
    value_type = type(value)
    if value_type is int or value is None or value_type is str:
        return value
    if value_type is bool or value_type is float:
        return value_type, repr(value)
    if (value_type is tuple or value_type is list) and len(value) <= _MAX_SEQUENCE_LENGTH:
        return value_type, *map(_make_static_key, value)
    if isinstance(value, type | np.dtype):
        return value_type, value
    raise _UncacheableError


def _make_array_key(value: Any) -> Hashable:
    if value is None:
        return None
    if isinstance(value, Tracer) or not isinstance(value, jax.Array):
        raise _UncacheableError
    return value.aval


def _make_index_key(value: Any) -> object:
    if not isinstance(value, jax.Array):
        return _make_static_key(value)
    is_supported = value.size in _INDEX_VECTOR_LENGTHS and value.dtype == np.int32
    if isinstance(value, Tracer) or not is_supported or not value.is_fully_addressable:
        raise _UncacheableError
    return value.aval


def _make_abstract(value: Any) -> Any:
    return jax.ShapeDtypeStruct(value.shape, value.dtype) if isinstance(value, jax.Array) else value


def memoize_shape_rule(rule: Callable[..., BoundArguments], array_count: int) -> Callable[..., BoundArguments]:
    """Add a cache to `rule`, which reads only the shape and the dtype of its first `array_count` arguments."""
    cache: dict[Hashable, _Entry | None] = {}
    names = tuple(inspect.signature(rule).parameters)
    key_functions = {name: _make_index_key if name in _INDEX_VECTOR_NAMES else _make_static_key for name in names}
    key_functions |= dict.fromkeys(names[:array_count], _make_array_key)

    def compute_entry(arguments: dict[str, Any]) -> _Entry | None:
        """`None` if the rule fails without the values of the arrays."""
        # With abstract arrays, the rule cannot depend on their values, and the cache keeps no buffer alive.
        abstract_arguments = {name: _make_abstract(value) for name, value in arguments.items()}
        try:
            bound = rule(**abstract_arguments)
        except JopsError:
            return None
        array_operands = [
            (operand_index, name)
            for operand_index, operand in enumerate(bound.operands)
            for name, argument in abstract_arguments.items()
            if operand is argument and isinstance(argument, jax.ShapeDtypeStruct)
        ]
        runtime_checks = dict(bound.static.runtime_checks)
        checked_name = next((name for name in _INDEX_VECTOR_NAMES if runtime_checks.get(name)), None)
        return _Entry(bound, array_operands, checked_name)

    def validate_index_vector(entry: _Entry, name: str, arguments: dict[str, Any]) -> None:
        values = np.asarray(arguments[name])
        # Unsigned, a negative value exceeds every valid one.
        maximum = int(np.maximum.reduce(values.view(np.uint32)))
        total = int(np.add.reduce(values, dtype=np.int64))
        if maximum > entry.max_value or total > entry.max_total:
            static = rule(**arguments).static
            entry.bound = entry.bound._replace(static=static)  # It has no run-time check of the vector.
            entry.max_value = max(entry.max_value, maximum)
            entry.max_total = max(entry.max_total, total)

    def bind_with_cache(*args: Any, **kwargs: Any) -> BoundArguments:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        try:
            value_keys = [key_functions[name](value) for name, value in arguments.items()]
        except (_UncacheableError, KeyError):
            value_keys = None
        if value_keys is None:  # Outside the handler, so that an error of the rule has no irrelevant context.
            return rule(*args, **kwargs)
        key = (*value_keys, tuple(kwargs), jax.enable_x64.value)
        entry = cache.get(key)
        if entry is None and key not in cache:
            if len(cache) >= _MAX_ENTRIES:
                cache.clear()
            entry = cache[key] = compute_entry(arguments)
        if entry is None or len(arguments) != len(args) + len(kwargs):
            return rule(*args, **kwargs)
        if entry.checked_name is not None:
            validate_index_vector(entry, entry.checked_name, arguments)
        operands = list(entry.bound.operands)
        for operand_index, name in entry.array_operands:
            operands[operand_index] = arguments[name]
        return BoundArguments(entry.bound.result, tuple(operands), entry.bound.static)

    return bind_with_cache
