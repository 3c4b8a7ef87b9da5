"""Shape rules: one function per op validates its arguments, both for `jops.shapes` and for the op itself."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper, wraps
from typing import Any, get_args

import jax
import numpy as np

from jops._common.arguments import as_bool
from jops._common.operands import Operand, as_array
from jops._core.bound_arguments import BoundArguments, is_shape_dtype
from jops._core.config import is_deferring_value_checks
from jops._core.memoization import memoize_shape_rule
from jops.errors import JopsError, ShapeError


class ShapeRule[**P]:
    """Calling it returns the type of the op's result. The op itself calls `bind_arguments`."""

    __name__: str

    def __init__(self, bind_arguments: Callable[P, BoundArguments]) -> None:
        update_wrapper(self, bind_arguments)
        self.bind_arguments = bind_arguments

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        result = self.bind_arguments(*args, **kwargs).result
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(*leaf), result, is_leaf=is_shape_dtype)

    def __repr__(self) -> str:
        return f"<shape rule of jops.{self.__name__}>"


def shape_rule[**P](*array_names: str, memoize: bool = True) -> Callable[[Callable[P, BoundArguments]], ShapeRule[P]]:
    """A decorator that creates a `ShapeRule`.

    Args:
        array_names: The leading parameters of which the rule reads only the shape and the dtype.
        memoize: Whether to cache results. Pass False if they depend on anything but the arguments.
    """

    def create_rule(function: Callable[P, BoundArguments]) -> ShapeRule[P]:
        leading_names = tuple(inspect.signature(function).parameters)[: len(array_names)]
        assert leading_names == array_names, f"{array_names} must be the first parameters of {function.__name__}"
        rule = _retry_with_traced_operands(validate_public_call(function))
        if memoize:
            rule = update_wrapper(memoize_shape_rule(rule, len(array_names)), function)
        return ShapeRule(rule)

    return create_rule


def _retry_with_traced_operands[**P](rule: Callable[P, BoundArguments]) -> Callable[P, BoundArguments]:
    """Under `jops.checked`, leave an invalid NumPy operand to the run-time check, so that it sets the flag."""

    def trace_operand(parameter: inspect.Parameter, value: Any) -> Any:
        may_be_traced = parameter.name == "offset" or Operand in (parameter.annotation, *get_args(parameter.annotation))
        if may_be_traced and isinstance(value, np.ndarray | np.generic):
            return jax.lax.optimization_barrier(as_array(parameter.name, value))
        return value

    @wraps(rule)
    def bind_with_retry(*args: P.args, **kwargs: P.kwargs) -> BoundArguments:
        try:
            return rule(*args, **kwargs)
        except JopsError:
            if is_deferring_value_checks.get():
                signature = inspect.signature(rule)
                arguments = signature.bind(*args, **kwargs).arguments.items()
                # An error that tracing does not remove is about a static property, so the first error stands.
                with suppress(JopsError):
                    traced = {name: trace_operand(signature.parameters[name], value) for name, value in arguments}
                    return rule(**traced)  # type: ignore[call-arg]
            raise

    return bind_with_retry


def _is_flag(parameter: inspect.Parameter) -> bool:
    """Whether `parameter` takes only a bool. One with a union type, such as `bool | str`, is validated by its rule."""
    return type(parameter.default) is bool and not get_args(parameter.annotation)


def validate_public_call[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """Validate the boolean keyword arguments of `function`, and prefix each of its errors with its name."""
    parameters = inspect.signature(function).parameters
    flag_names = {name for name, parameter in parameters.items() if _is_flag(parameter)}

    @wraps(function)
    def call_with_validation(*args: P.args, **kwargs: P.kwargs) -> Result:
        try:
            for name in flag_names.intersection(kwargs):
                if type(kwargs[name]) is not bool:
                    kwargs[name] = as_bool(name, kwargs[name])
            return function(*args, **kwargs)
        except JopsError as error:
            error.args = (f"{function.__name__}: {error}",)
            raise
        except jax.errors.InconclusiveDimensionOperation as error:
            raise ShapeError(
                f"{function.__name__}: {str(error).splitlines()[0]} Make that size concrete, or give it a lower "
                "bound, as in jax.export.symbolic_shape('n + 400')."
            ) from None

    return call_with_validation
