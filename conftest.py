"""Configuration of the tests and the doctests: four CPU devices, a compilation cache, and the policy on skips."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops

jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="fail a test that skips for an unlisted reason")
    parser.addini("allowed_skip_reasons", "regular expressions for the skips that --fail-on-skip allows", "linelist")


def pytest_configure(config):
    # Compilation is most of the tests' time, and many tests compile the same program.
    cache_directory = jax.config.jax_compilation_cache_dir or config.cache.mkdir("xla")
    jax.config.update("jax_compilation_cache_dir", str(cache_directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def fail_unlisted_skip(report, config):
    if report.skipped and config.getoption("--fail-on-skip"):
        _, _, reason = report.longrepr
        if not any(re.search(pattern, reason) for pattern in config.getini("allowed_skip_reasons")):
            report.outcome = "failed"
            report.longrepr = f"{reason}. Fix the cause, or add it to allowed_skip_reasons in pyproject.toml."
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_unlisted_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_unlisted_skip((yield), collector.config)


@pytest.fixture(autouse=True)
def populate_doctest_namespace(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jops=jops)
