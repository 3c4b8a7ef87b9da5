"""Whether every device reaches the assertion that is being lowered.

Under `shard_map`, a check can raise only after a collective has told all devices about the failure. A collective that
some devices never reach would hang on valid input.
"""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from jax.extend.core import Jaxpr, JaxprEqn, primitives

from jops._core.jax_internals import (
    get_call_primitives,
    get_shard_map_primitive,
    list_enclosing_equations,
    list_subjaxprs,
)

_divergent_jaxprs: WeakKeyDictionary[Jaxpr, set[Jaxpr]] = WeakKeyDictionary()


def is_uniform_control_flow() -> bool:
    """Whether all devices of the enclosing `shard_map` are known to execute the current equation equally often."""
    program, equations = list_enclosing_equations()
    if program is None:
        return False
    if program not in _divergent_jaxprs:
        _divergent_jaxprs[program] = set(_find_divergent_jaxprs(program, None, False, set()))

    tracks_varying = None
    for parent, equation in zip([None, *equations], equations, strict=False):
        # JAX lowers a jaxpr once for all its callers, so one divergent caller anywhere in the program counts.
        if not _divergent_jaxprs[program].isdisjoint(list_subjaxprs(equation)):
            return False
        is_loop_of_scan = parent and parent.primitive is primitives.scan_p and equation.primitive is primitives.while_p
        if _may_diverge(equation, tracks_varying) and not is_loop_of_scan:
            return False
        tracks_varying = _update_tracks_varying(equation, tracks_varying)
    return tracks_varying is not None


def _update_tracks_varying(equation: JaxprEqn, tracks_varying: bool | None) -> bool | None:
    """Whether the types inside `equation` say which values vary between devices; `None` outside any `shard_map`."""
    if equation.primitive is get_shard_map_primitive():
        return tracks_varying is not False and equation.params["check_vma"]
    return tracks_varying


def _may_diverge(equation: JaxprEqn, tracks_varying: bool | None) -> bool:
    """Whether devices may differ in which of the jaxprs of `equation` they run, or in how often."""
    primitive = equation.primitive
    if tracks_varying is None or primitive in (primitives.scan_p, get_shard_map_primitive(), *get_call_primitives()):
        return False
    if primitive is primitives.cond_p:
        if equation.params.get("branches_platforms") is not None:
            return False
        predicate = equation.invars[0].aval
    elif primitive is primitives.while_p:
        predicate = equation.params["cond_jaxpr"].out_avals[0]
    else:
        return True
    return not tracks_varying or bool(predicate.manual_axis_type.varying)  # type: ignore[attr-defined]


def _find_divergent_jaxprs(
    jaxpr: Jaxpr, tracks_varying: bool | None, is_divergent: bool, visited: set[tuple[Jaxpr, bool | None, bool]]
) -> Iterator[Jaxpr]:
    if (jaxpr, tracks_varying, is_divergent) in visited:
        return
    visited.add((jaxpr, tracks_varying, is_divergent))
    if is_divergent:
        yield jaxpr
    for equation in jaxpr.eqns:
        for subjaxpr in list_subjaxprs(equation):
            inner_tracks_varying = _update_tracks_varying(equation, tracks_varying)
            inner_is_divergent = is_divergent or _may_diverge(equation, tracks_varying)
            yield from _find_divergent_jaxprs(subjaxpr, inner_tracks_varying, inner_is_divergent, visited)
