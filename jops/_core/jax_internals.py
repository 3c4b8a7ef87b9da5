"""Every use of JAX that its public API does not cover. `tests/core/test_jax_internals.py` tests each one."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import jax
from jax.extend.backend import backends
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params, primitives
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, AxisType

from jops._core.bits import assume_exact_16_bit_copies
from jops._core.config import TraceConfig


@dataclass(frozen=True)
class LoweringTarget:
    """What a primitive is being lowered for.

    Attributes:
        is_cpu: Whether the platform is a CPU.
        has_float64: Whether the platform has fast float64 arithmetic. A TPU does not.
        out_avals: The types of the primitive's results.
        mesh: The mesh of all devices of the program.
        manual_axes: The mesh axes of the enclosing `shard_map`s, in the mesh's order.
        has_symbolic_shapes: Whether the program has symbolic dimensions.
        is_export: Whether the program is lowered by `jax.export`.
        supports_callbacks: Whether the program can contain a host callback.
    """

    is_cpu: bool
    has_float64: bool
    out_avals: list[Any]
    mesh: AbstractMesh
    manual_axes: tuple[Any, ...]
    has_symbolic_shapes: bool
    is_export: bool
    supports_callbacks: bool

    @property
    def is_partitioned(self) -> bool:
        """Whether XLA's partitioner may split the primitive over devices."""
        return any(size > 1 for name, size in self.mesh.shape.items() if name not in self.manual_axes)


def _get_mesh(axis_context: Any) -> AbstractMesh:
    if isinstance(axis_context, mlir.SPMDAxisContext):
        return axis_context.mesh.abstract_mesh
    for mesh in (jax.sharding.get_abstract_mesh(), axis_context.abstract_mesh):
        if mesh is not None and mesh.size == axis_context.num_devices:
            return mesh
    return AbstractMesh((axis_context.num_devices,), ("devices",), (AxisType.Auto,))


def _has_backend(module_context: Any) -> bool:
    """False for a program that is compiled ahead of time, for a device that this process does not have."""
    backend = module_context.backend
    return backend is not None and backend in backends().values() and bool(module_context.get_backend(optional=True))


def _create_target(context: Any, platforms: set[str], config: TraceConfig) -> LoweringTarget:
    module_context = context.module_context
    mesh = _get_mesh(module_context.axis_context)
    manual_axis_names = getattr(module_context.axis_context, "manual_axes", ())
    manual_axes = tuple(name for name in mesh.axis_names if name in manual_axis_names)
    is_export = module_context.lowering_parameters.for_export
    return LoweringTarget(
        is_cpu=platforms == {"cpu"} and config.forced_implementation != "accelerator",
        has_float64=platforms <= {"cpu", "cuda", "rocm"},
        out_avals=context.avals_out,
        mesh=mesh,
        manual_axes=manual_axes,
        has_symbolic_shapes=bool(module_context.shape_poly_state.dim_vars),
        is_export=is_export,
        supports_callbacks=_has_backend(module_context) and not is_export,
    )


def register_lowering(primitive: Primitive, function: Callable[..., Any], cacheable: bool = True) -> None:
    """Lower `primitive` by tracing `function(target, *operands, **params)`, under its `config` parameter if it has one.

    JAX lowers a `cacheable` primitive once per module, as a function, so `function` is not called for each equation.
    """

    def lower_primitive(platform: str | None, context: Any, *operands: Any, **params: Any) -> Any:
        config = params.pop("config", None) or TraceConfig.get_current()
        platforms = {platform} if platform else set(context.module_context.platforms)
        if cacheable and not platform:
            platforms.discard("cpu")
        with config.apply():
            target = _create_target(context, platforms, config)
            lowering_rule = mlir.lower_fun(lambda *arrays: jax.tree.leaves(function(target, *arrays, **params)))
            # An exported module may be compiled by another version of XLA.
            with assume_exact_16_bit_copies(target.is_cpu and not (target.is_export or target.is_partitioned)):
                return list(lowering_rule(context, *operands))

    for platform in (None, "cpu") if cacheable else (None,):
        mlir.register_lowering(primitive, partial(lower_primitive, platform), platform, cacheable=cacheable)


def register_batching_rule(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Register `rule(operands, batch_axes, **params)`, which returns the results and their batch axes."""
    batching.fancy_primitive_batchers[primitive] = lambda axis_data, *args, **params: rule(*args, **params)


def list_enclosing_equations() -> tuple[Jaxpr | None, list[JaxprEqn]]:
    """During lowering: the whole program, and the equations around the one being lowered, outermost first.

    A lowering rule receives neither, so they are read from the call stack. If it has changed, the program is `None`.
    """
    program = None
    equations = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "jaxpr_subcomp" and {"jaxpr", "eqn"} <= set(frame.f_locals):
            program = frame.f_locals["jaxpr"]
            equations.append(frame.f_locals["eqn"])
    return program, equations[:0:-1]


# Private modules are imported at first use, so that a change in JAX cannot break `import jops`.


@cache
def get_shard_map_primitive() -> Primitive:
    return import_module("jax._src.shard_map").shard_map_p


@cache
def get_hijax_primitive() -> Primitive:
    return import_module("jax._src.hijax").call_hi_primitive_p


def get_call_primitives() -> tuple[Primitive, ...]:
    """The primitives that run their jaxpr exactly once."""
    p = primitives
    return p.jit_p, p.closed_call_p, p.remat_p, p.custom_jvp_call_p, p.custom_vjp_call_p


def list_subjaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    """The jaxprs in the parameters of `equation`. `jaxprs_in_params` misses those of a hijax primitive."""
    if equation.primitive is get_hijax_primitive():
        return list(_find_hijax_jaxprs(equation.params["_prim"]))
    return list(jaxprs_in_params(equation.params))


def _find_hijax_jaxprs(hijax_primitive: Any) -> Iterator[Jaxpr]:
    for value in hijax_primitive.params.values():
        yield from jaxprs_in_params({"value": value.jaxpr if isinstance(value, jax.stages.Traced) else value})


@dataclass(frozen=True)
class HijaxDescription:
    """What a hijax equation stands for.

    Attributes:
        expand: Computes its results from its operands, with ordinary primitives.
        checkpoint_options: The keyword arguments of `jax.checkpoint`, if it is a checkpoint.
        has_custom_vjp: Whether it has only reverse-mode rules.
    """

    expand: Callable[..., Any]
    checkpoint_options: dict[str, Any] | None
    has_custom_vjp: bool


def describe_hijax_primitive(params: dict[str, Any]) -> HijaxDescription:
    primitive = params["_prim"]
    checkpoint_options = None
    if isinstance(primitive, import_module("jax._src.ad_checkpoint").RematTraced):
        checkpoint_options = {name: value for name, value in primitive.params.items() if name != "jaxpr"}
    base_class: Any = type(primitive).__mro__[-2]
    is_custom_vjp = isinstance(primitive, import_module("jax._src.hijax").CustomVJPTraced)
    has_custom_vjp = is_custom_vjp or type(primitive).jvp is base_class.jvp
    return HijaxDescription(partial(get_hijax_primitive().to_lojax, **params), checkpoint_options, has_custom_vjp)


def append_jit_result(params: dict[str, Any]) -> dict[str, Any]:
    """The parameters of a `jit` equation that has one more result, with no specified sharding or layout."""
    unspecified = import_module("jax._src.sharding_impls").UNSPECIFIED
    out_shardings = (*params["out_shardings"], unspecified)
    return params | dict(out_shardings=out_shardings, out_layouts=(*params["out_layouts"], None))


def split_scan_operands(params: dict[str, Any], operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants, the initial carry and the scanned arrays of a `scan` equation."""
    constant_count, carry_count = map(len, params["ft_in"].unpack()[:2])
    xs_start = constant_count + carry_count
    return list(operands[:constant_count]), list(operands[constant_count:xs_start]), list(operands[xs_start:])
