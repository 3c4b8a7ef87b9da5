"""The errors that jops raises at trace time."""

__all__ = ["ArgumentError", "DTypeError", "JopsError", "ShapeError"]


class JopsError(Exception):
    """The base class of every error that jops raises at trace time."""


class ShapeError(JopsError, ValueError):
    """A size, axis or stride is invalid, or inconsistent with another argument."""


class ArgumentError(JopsError, ValueError):
    """An argument has an invalid value, or is traced but must be static."""


class DTypeError(JopsError, TypeError):
    """An argument has a dtype that the op does not support."""
