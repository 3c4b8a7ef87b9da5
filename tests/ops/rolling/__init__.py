"""Tests of `rolling`."""
