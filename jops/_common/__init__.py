"""Helpers that depend on no op: sizes, dtypes, argument normalisation, stride algebra and indexing."""
