"""Estimates the cost of a benchmark case on an H100."""

import jax

import jops
from benchmarks.h100.model import estimate_cost
from benchmarks.harness import has_runtime_checks, transform_for_mode
from benchmarks.registry import VMAP_BATCH_SIZE


def list_input_types(case, mode):
    batch_shape = (VMAP_BATCH_SIZE,) if mode == "vmap" else ()
    input_types = [jax.ShapeDtypeStruct(batch_shape + x.shape, x.dtype) for x in case.inputs]
    return [jax.eval_shape(case.jops, *input_types), *input_types] if mode == "grad" else input_types


def estimate_jops_cost(case, mode):
    input_types = list_input_types(case, mode)
    function = transform_for_mode(case.jops, mode)
    # A compile-only device supports no callbacks, so checks return a flag. Raising would add one synchronisation.
    if has_runtime_checks(function, *input_types):
        function = jops.checked(function)
    return estimate_cost(function, *input_types, donates_input=case.donates_input)
