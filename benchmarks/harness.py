"""Times one case in one mode. All candidates get the same data, and their results are compared before timing."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jops
from benchmarks.libraries import BASELINE_LIBRARIES, ON_CPU
from benchmarks.registry import VMAP_BATCH_SIZE, InputGenerator
from benchmarks.timing import Candidate, measure_best_times

_invert_bits = jax.jit(jnp.invert)
_return_input = jax.jit(lambda x: x)


class CompilationCounter:
    count = 0

    @classmethod
    def record_event(cls, event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            cls.count += 1


jax.monitoring.register_event_duration_secs_listener(CompilationCounter.record_event)


def transform_for_mode(function, mode, donates_input=False):
    """Applies the transformation of `mode`. "eager" applies `jit`, because stock JAX is always jitted."""

    def call_with_empty_caches(*arguments):
        jax.clear_caches()
        return function(*arguments)

    def compute_vjp(cotangent, x, *other_arguments):
        _, vjp = jax.vjp(lambda x: function(x, *other_arguments), x)
        return vjp(cotangent)[0]

    if mode == "cold":
        return call_with_empty_caches
    if mode == "grad":
        return jax.jit(compute_vjp)
    if mode == "vmap":
        return jax.jit(jax.vmap(function))
    return jax.jit(function, donate_argnums=(0,) if donates_input else ())


def _match_output_shape(function, jops_function):
    """Reshapes a flattened stock result to that of `jops_function`, so that both take the same cotangent."""

    def call_and_reshape(*arguments):
        result = function(*arguments)
        if isinstance(result, jax.Array):
            return result.reshape(jax.eval_shape(jops_function, *arguments).shape)
        return result

    return call_and_reshape


def get_stock_implementations(case):
    """Returns the stock JAX functions of `case`, named jax, jax' and so on."""
    functions = case.jax if isinstance(case.jax, list) else [case.jax]
    return {"jax" + "'" * index: _match_output_shape(function, case.jops) for index, function in enumerate(functions)}


def has_runtime_checks(jitted_function, *arguments):
    return "jops_assert" in str(jitted_function.trace(*arguments).jaxpr)


def count_elements(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def count_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _is_16_bit(result):
    return jax.tree.leaves(result)[0].dtype.itemsize == 2


def _make_jax_candidate(function, *arguments):
    return Candidate(partial(function, *arguments), jax.block_until_ready)


def _make_donating_candidate(function, buffer, *other_arguments):
    """Passes the result of each call as the first argument of the next."""
    buffer = buffer.copy()

    def update_buffer():
        nonlocal buffer
        buffer = jax.tree.leaves(function(buffer, *other_arguments))[0]
        return buffer

    return Candidate(update_buffer, jax.block_until_ready)


def _make_library_candidate(library, function, mode, inputs, cotangent):
    if mode == "grad":
        x, *other_arguments = map(library.from_numpy, inputs)
        call = library.make_backward(function, x, other_arguments, library.from_numpy(cotangent))
    elif mode == "vmap":
        batch = [[library.from_numpy(x[i]) for x in inputs] for i in range(VMAP_BATCH_SIZE)]

        def loop_over_batch():
            results = [function(*arguments) for arguments in batch]
            return jax.tree.map(lambda *leaves: library.stack_results(leaves), *results)

        call = loop_over_batch
    else:
        call = partial(function, *map(library.from_numpy, inputs))
    return Candidate(call, library.wait_for_result)


def _subsample_array(x):
    step = 1 + x.size // 10**6 * 6
    # A view of a JAX array would keep its buffer from being donated.
    return np.array(x).ravel()[::step].astype(np.float64)


def _are_results_close(jops_result, baseline_result):
    tolerance = 0.05 if _is_16_bit(jops_result) else 1e-4
    for leaves in zip(jax.tree.leaves(jops_result), jax.tree.leaves(baseline_result), strict=True):
        actual, expected = map(_subsample_array, leaves)
        if actual.shape != expected.shape:
            return False
        if not np.allclose(actual, expected, rtol=tolerance, atol=tolerance * max(abs(actual).mean(), 1)):
            return False
    return True


def _validate_baselines(case, mode, inputs, cotangent, stock_candidates, jops_result):
    """Runs each baseline once. Returns the candidates to time, and the reason for each exclusion."""
    candidates = dict(stock_candidates)
    results = {name: candidate() for name, candidate in candidates.items()}
    excluded = {}
    for name, library in BASELINE_LIBRARIES.items():
        function = getattr(case, name)
        supports_grad = library.make_backward is not None and not isinstance(cotangent, list)
        if function is None or (mode == "grad" and not supports_grad):
            continue
        try:
            candidate = _make_library_candidate(library, function, mode, () if case.is_random else inputs, cotangent)
            results[name] = jax.tree.map(library.to_numpy, candidate())
        except (RuntimeError, NotImplementedError, TypeError, ValueError) as error:
            excluded[name] = f"raised {type(error).__name__}"
        else:
            candidates[name] = candidate

    mismatches = [name for name in results if not (case.is_random or _are_results_close(jops_result, results[name]))]
    excluded |= dict.fromkeys(mismatches, "returns a different result")
    if len(mismatches) < len(results):
        return {name: candidate for name, candidate in candidates.items() if name not in excluded}, excluded
    if not _is_16_bit(jops_result):
        raise AssertionError(f"The result of jops matches no baseline library: {excluded}")
    # Every baseline may lose precision in 16 bits. They are timed regardless.
    return candidates, excluded


def _make_bandwidth_candidate(result):
    """Returns the memory-bandwidth bound: a jitted elementwise pass that writes as many bytes as `result` has."""
    block_count = -(-count_bytes(result) // 256)
    return _make_jax_candidate(_invert_bits, jnp.ones(block_count * 64, np.uint32))


def _make_batch(x):
    """Shuffles `x` for each batch element, or the branch predictor would memorise the counts."""
    return np.stack([np.random.default_rng(i).permutation(x) for i in range(VMAP_BATCH_SIZE)])


def _time_call(candidate):
    start_time = time.perf_counter()
    result = candidate()
    return result, time.perf_counter() - start_time


def prepare_timing(case, mode, times_checked=not ON_CPU):
    """Compiles the candidates and compares their results. Returns the function that times them."""
    inputs = tuple(map(_make_batch, case.inputs)) if mode == "vmap" else case.inputs
    arguments = jax.device_put(list(inputs))
    cotangent = None
    if mode == "grad":
        output_types = jax.eval_shape(case.jops, *arguments)
        cotangent = jax.tree.map(lambda leaf: InputGenerator(0, 1, leaf.dtype).draw_array(*leaf.shape), output_types)
        arguments.insert(0, jax.device_put(cotangent))

    make_candidate = _make_donating_candidate if case.donates_input else _make_jax_candidate
    jops_function = case.jops if mode == "eager" else transform_for_mode(case.jops, mode, case.donates_input)
    jops_candidate = make_candidate(jops_function, *arguments)
    stock_candidates = {
        name: make_candidate(transform_for_mode(function, mode, case.donates_input), *arguments)
        for name, function in get_stock_implementations(case).items()
    }

    initial_compilation_count = CompilationCounter.count
    result, first_call_seconds = _time_call(jops_candidate)
    compilation_count = CompilationCounter.count - initial_compilation_count
    stock_first_call_seconds = min((_time_call(candidate)[1] for candidate in stock_candidates.values()), default=None)

    baselines, excluded = _validate_baselines(case, mode, inputs, cotangent, stock_candidates, result)
    controls = {
        "bandwidth": _make_bandwidth_candidate(result),
        "identity": _make_jax_candidate(_return_input, jnp.zeros(8)),
    }
    is_jitted = mode not in ("eager", "cold")
    if is_jitted and times_checked and has_runtime_checks(jops_function, *arguments):
        checked_function = transform_for_mode(jops.checked(jops_function), "jit", case.donates_input)
        controls["checked"] = make_candidate(checked_function, *arguments)
    for candidate in controls.values():
        candidate()

    temporary_bytes = None
    if is_jitted:
        temporary_bytes = jops_function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    record = {
        "elements": max(count_elements(result), count_elements(arguments)),
        "result_bytes": count_bytes(result),
        "input_bytes": count_bytes(arguments),
        "temporary_bytes": temporary_bytes,
        "excluded": excluded,
    }

    def measure_case(was_compiled_serially):
        times = measure_best_times({"jops": jops_candidate} | baselines | controls, queue_calls=not ON_CPU)
        if stock_times := [times.pop(name) for name in stock_candidates if name in times]:
            times["jax"] = min(stock_times)
        record["ms"] = {name: float(f"{1e3 * seconds:.4g}") for name, seconds in times.items()}
        # Parallel compilation distorts the time and the compilation count of the first call.
        if was_compiled_serially:
            record["compile_s"] = round(max(first_call_seconds - times["jops"], 0), 3)
            if "jax" in times:
                record["jax_compile_s"] = round(max(stock_first_call_seconds - times["jax"], 0.001), 3)
            record["compilations"] = compilation_count
        return record

    return measure_case
