"""Evaluates a jaxpr with its assertions turned into one more result, the flag `ok`.

`checkify` does this for its own checks, but fails on a `scan` or `cond` in or around a `shard_map`, and on a `vmap` of
a `while_loop`. Only equations that contain an assertion are rebuilt, and one that has no rule here is an error.
"""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, primitives
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jops._checks.assertions import assert_p, checks
from jops._core import jax_internals
from jops._core.sharding import mark_varying
from jops.errors import ArgumentError

type Params = dict[str, Any]
type ResultsAndFlag = tuple[list[Any], Array]


def call_with_flag[Result](function: Callable[..., Result], *args: Any) -> tuple[Result, Array]:
    """Return `function(*args)`, and whether all of its assertions passed."""
    # An assertion that the interpreter does not find then raises, whatever mode the caller has set.
    with checks("raise"):
        jaxpr, out_types = jax.make_jaxpr(function, return_shape=True)(*args)
    results, ok = _eval_jaxpr(jaxpr, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(out_types), map(_convert_literal, results)), ok


def _convert_literal(value: Any) -> Any:
    is_float0 = getattr(value, "dtype", None) == jax.dtypes.float0
    return value if is_float0 else jnp.asarray(value)


def _eval_jaxpr(closed_jaxpr: Any, *args: Any) -> ResultsAndFlag:
    jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
    constants = getattr(closed_jaxpr, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read_values(variables: Sequence[Any]) -> list[Any]:
        return [variable.val if isinstance(variable, Literal) else values[variable] for variable in variables]

    flags = []
    for equation in jaxpr.eqns:
        operands = read_values(equation.invars)
        ok = None
        with equation.ctx.manager:
            if _may_contain_assertion(equation):
                results, ok = _select_rule(equation.primitive)(equation.primitive, equation.params, *operands)
            else:
                results = _bind_primitive(equation.primitive, equation.params, *operands)
        values.update(zip(equation.outvars, results, strict=True))
        if ok is not None:
            flags.append(_move_to_current_mesh(ok))
    return read_values(jaxpr.outvars), reduce(operator.and_, flags) if flags else jnp.array(True)


_assertion_cache: WeakKeyDictionary[Jaxpr, bool] = WeakKeyDictionary()


def _may_contain_assertion(equation: JaxprEqn) -> bool:
    subjaxprs = jax_internals.list_subjaxprs(equation)
    # A hijax primitive without jaxprs is opaque until it is expanded.
    is_opaque = not subjaxprs and equation.primitive is jax_internals.get_hijax_primitive()
    return equation.primitive is assert_p or is_opaque or any(map(_jaxpr_may_contain_assertion, subjaxprs))


def _jaxpr_may_contain_assertion(jaxpr: Jaxpr) -> bool:
    if jaxpr not in _assertion_cache:
        _assertion_cache[jaxpr] = any(map(_may_contain_assertion, jaxpr.eqns))
    return _assertion_cache[jaxpr]


def _bind_primitive(primitive: Primitive, params: Params, *operands: Any) -> list[Any]:
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def _move_to_current_mesh(ok: Array) -> Array:
    """Inside an op, explicit mesh axes are automatic. Its flag must be combined with flags from outside."""
    current_mesh = jax.sharding.get_abstract_mesh()
    flag_mesh = jax.typeof(ok).sharding.mesh
    if flag_mesh.empty or current_mesh.empty or flag_mesh == current_mesh:
        return ok
    return jax.sharding.reshard(ok, PartitionSpec())


def _mark_flag_varying(ok: Array) -> Array:
    """Under `shard_map`, the flags of all branches, iterations and derivative rules must have the same type."""
    return mark_varying(ok, frozenset(jax.sharding.get_abstract_mesh().manual_axes))


def _eval_with_varying_flag(jaxpr: Any, *args: Any) -> ResultsAndFlag:
    results, ok = _eval_jaxpr(jaxpr, *args)
    return results, _mark_flag_varying(ok)


def _cache_by_params(rule: Callable[..., ResultsAndFlag]) -> Callable[..., ResultsAndFlag]:
    """Trace `rule` once for equal parameters. With new jaxprs on each call, an eager loop would always recompile."""

    @lru_cache(maxsize=256)
    def jit_rule(primitive: Primitive, params: tuple[tuple[str, Any], ...]) -> Callable[..., ResultsAndFlag]:
        return jax.jit(partial(rule, primitive, dict(params)), inline=jax.Inline.JAX_EARLY)

    return lambda primitive, params, *operands: jit_rule(primitive, tuple(params.items()))(*operands)


# Calls and control flow. Each rule takes an equation's primitive, parameters and operands.


def _eval_assertion(primitive: Primitive, params: Params, ok: Array, *payload: Array) -> ResultsAndFlag:
    return [ok], jnp.all(ok)


def _eval_call(primitive: Primitive, params: Params, *operands: Any) -> ResultsAndFlag:
    return _eval_jaxpr(params["call_jaxpr"], *operands)


_flagged_jaxprs: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _eval_jit(primitive: Primitive, params: Params, *operands: Any) -> ResultsAndFlag:
    jaxpr = params["jaxpr"]
    if jaxpr not in _flagged_jaxprs:
        _flagged_jaxprs[jaxpr] = jax.make_jaxpr(partial(_eval_jaxpr, jaxpr))(*jaxpr.in_avals)
    flagged_params = jax_internals.append_jit_result(params) | dict(jaxpr=_flagged_jaxprs[jaxpr])
    *results, ok = _bind_primitive(primitive, flagged_params, *operands)
    return results, ok


def _eval_remat(primitive: Primitive, params: Params, *operands: Any) -> ResultsAndFlag:
    flagged = jax.make_jaxpr(partial(_eval_jaxpr, params["jaxpr"]))(*operands)
    # This primitive takes a jaxpr without constants.
    call_flagged = partial(jax.core.eval_jaxpr, flagged.jaxpr)
    jaxpr = jax.make_jaxpr(lambda consts, *args: call_flagged(consts, *args))(list(flagged.consts), *operands).jaxpr
    prevent_cse = params["prevent_cse"]
    if not isinstance(prevent_cse, bool):
        prevent_cse = (False,) * len(flagged.consts) + prevent_cse
    flagged_params = params | dict(jaxpr=jaxpr, prevent_cse=prevent_cse)
    *results, ok = _bind_primitive(primitive, flagged_params, *flagged.consts, *operands)
    return results, ok


@_cache_by_params
def _eval_cond(primitive: Primitive, params: Params, index: Array, *operands: Any) -> ResultsAndFlag:
    branches = [jax.make_jaxpr(partial(_eval_with_varying_flag, b))(*b.in_avals) for b in params["branches"]]
    *results, ok = _bind_primitive(primitive, params | dict(branches=tuple(branches)), index, *operands)
    return results, ok


@_cache_by_params
def _eval_scan(primitive: Primitive, params: Params, *operands: Any) -> ResultsAndFlag:
    constants, initial_carry, xs = jax_internals.split_scan_operands(params, operands)

    def run_body(carry: list[Any], x: list[Any]) -> tuple[list[Any], Any]:
        results, ok = _eval_jaxpr(params["jaxpr"], *constants, *carry, *x)
        return results[: len(carry)], (results[len(carry) :], ok)

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, outputs = lax.scan(run_body, initial_carry, xs, **options)
    ys, ok = outputs
    return [*carry, *ys], jnp.all(ok)


@_cache_by_params
def _eval_while(primitive: Primitive, params: Params, *operands: Any) -> ResultsAndFlag:
    """The predicate is computed in the body, where its assertions can update the flag. Under `vmap` it has axes."""
    predicate_constant_count = params["cond_nconsts"]
    constant_count = predicate_constant_count + params["body_nconsts"]

    def make_state(constants: Sequence[Any], carry: Sequence[Any], ok: Array) -> list[Any]:
        (predicate,), predicate_ok = _eval_jaxpr(params["cond_jaxpr"], *constants[:predicate_constant_count], *carry)
        return [predicate, _mark_flag_varying(jnp.broadcast_to(ok & predicate_ok, predicate.shape)), *carry]

    def run_body(constants: Sequence[Any], predicate: Array, ok: Array, *carry: Any) -> list[Any]:
        results, body_ok = _eval_jaxpr(params["body_jaxpr"], *constants[predicate_constant_count:], *carry)
        return make_state(constants, results, ok & body_ok)

    constants = operands[:constant_count]
    state = make_state(constants, operands[constant_count:], jnp.array(True))
    loop_params = dict(
        cond_nconsts=0,
        cond_jaxpr=jax.make_jaxpr(lambda predicate, *_: predicate)(*state),
        body_nconsts=constant_count,
        body_jaxpr=jax.make_jaxpr(run_body)(constants, *state),
    )
    _, ok, *results = _bind_primitive(primitive, params | loop_params, *constants, *state)
    return results, jnp.all(ok)


def _eval_shard_map(primitive: Primitive, params: Params, *operands: Any) -> ResultsAndFlag:
    manual_axes = tuple(name for name in params["mesh"].axis_names if name in params["newly_manual_axes"])

    def run_shard(*operands: Any) -> tuple[tuple[Any, ...], Array]:
        results, ok = _eval_with_varying_flag(params["jaxpr"], *operands)
        return tuple(results), ok[None]

    options = {name: params[name] for name in ("mesh", "in_specs", "check_vma")}
    out_specs = params["out_specs"], PartitionSpec(manual_axes)
    results, ok = jax.shard_map(run_shard, out_specs=out_specs, axis_names=set(manual_axes), **options)(*operands)
    return list(results), jnp.all(ok)


# Custom derivatives. The flag is one more result of a new custom function, whose rule differentiates the original
# equation under `call_with_flag`. So the assertions in a JVP rule or a forward rule count too.


def _bind_perturbed(
    primitive: Primitive, params: Params, operands: Sequence[Any], perturbed: dict[int, Any]
) -> list[Any]:
    return _bind_primitive(primitive, params, *(perturbed.get(index, x) for index, x in enumerate(operands)))


def _eval_custom_jvp(primitive: Primitive, params: Params, *operands: Any, jaxpr: Any = None) -> ResultsAndFlag:
    @jax.custom_jvp
    def compute_primal(*operands: Any) -> ResultsAndFlag:
        return _eval_with_varying_flag(jaxpr or params["call_jaxpr"], *operands)

    def compute_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        nonzero = {index: t for index, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        function = partial(_bind_perturbed, primitive, params, primals)
        (results, result_tangents), ok = call_with_flag(
            lambda: jax.jvp(function, [{index: primals[index] for index in nonzero}], [nonzero])
        )
        ok = _mark_flag_varying(ok)
        return (results, ok), (result_tangents, zero_from_primal(ok, symbolic_zeros=True))

    compute_primal.defjvp(compute_jvp, symbolic_zeros=True)
    return compute_primal(*operands)


def _eval_custom_vjp(primitive: Primitive, params: Params, *operands: Any, jaxpr: Any = None) -> ResultsAndFlag:
    operand_count = len(operands)

    @jax.custom_vjp
    def compute_primal(*operands: Any) -> ResultsAndFlag:
        return _eval_with_varying_flag(jaxpr or params["call_jaxpr"], *operands)

    def compute_forward(*primals: Any) -> tuple[ResultsAndFlag, Any]:
        function = partial(_bind_perturbed, primitive, params, [primal.value for primal in primals])
        perturbed = {index: primal.value for index, primal in enumerate(primals) if primal.perturbed}
        (results, pull_back), ok = call_with_flag(lambda: jax.vjp(function, perturbed))
        return (results, _mark_flag_varying(ok)), pull_back

    def compute_backward(pull_back: Any, cotangents: tuple[list[Any], Any]) -> tuple[Any, ...]:
        dense = [ad.zeros_like_aval(c.aval) if isinstance(c, SymbolicZero) else c for c in cotangents[0]]
        (gradients,) = pull_back(dense)
        return tuple(gradients.get(index) for index in range(operand_count))

    compute_primal.defvjp(compute_forward, compute_backward, symbolic_zeros=True)
    results, ok = compute_primal(*operands)
    # With `jax_custom_vjp3` the flag has a tangent, which `jnp.all` cannot differentiate. `&` drops it.
    return results, ok & True


def _eval_hijax(primitive: Primitive, params: Params, *operands: Any) -> ResultsAndFlag:
    """JAX's opt-in forms of `checkpoint`, `custom_jvp` and `custom_vjp`, and hijax primitives of other libraries."""
    description = jax_internals.describe_hijax_primitive(params)
    with checks("raise"):
        jaxpr = jax.make_jaxpr(description.expand)(*operands)
    if not _jaxpr_may_contain_assertion(jaxpr.jaxpr):
        return _bind_primitive(primitive, params, *operands), jnp.array(True)
    if description.checkpoint_options is not None:
        return jax.checkpoint(partial(_eval_jaxpr, jaxpr), **description.checkpoint_options)(*operands)
    rule = _eval_custom_vjp if description.has_custom_vjp else _eval_custom_jvp
    return rule(primitive, params, *operands, jaxpr=jaxpr)


def _select_rule(primitive: Primitive) -> Callable[..., ResultsAndFlag]:
    rules: dict[Primitive, Callable[..., ResultsAndFlag]] = {
        assert_p: _eval_assertion,
        primitives.jit_p: _eval_jit,
        primitives.closed_call_p: _eval_call,
        primitives.remat_p: _eval_remat,
        primitives.cond_p: _eval_cond,
        primitives.scan_p: _eval_scan,
        primitives.while_p: _eval_while,
        primitives.custom_jvp_call_p: _eval_custom_jvp,
        primitives.custom_vjp_call_p: _eval_custom_vjp,
        jax_internals.get_shard_map_primitive(): _eval_shard_map,
        jax_internals.get_hijax_primitive(): _eval_hijax,
    }
    if primitive not in rules:
        raise ArgumentError(
            f"checked: function has a run-time check inside {primitive.name}, which cannot return a flag. "
            "Check the argument outside it, and pass check=False inside."
        )
    return rules[primitive]
