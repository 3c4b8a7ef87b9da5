"""Fixtures and the Hypothesis profile that all tests share."""

import jax
import pytest
from hypothesis import HealthCheck, settings
from jax.experimental.compilation_cache import compilation_cache

from jops._core.config import force_implementation

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)

settings.load_profile("seeded")


@pytest.fixture(params=["default", "accelerator"] if jax.default_backend() == "cpu" else ["default"])
def implementation(request):
    """Run the test with the implementations that this device selects, and with those that an accelerator selects."""
    if request.param == "accelerator":
        request.getfixturevalue("skip_llvm_optimization")
    with force_implementation(None if request.param == "default" else request.param):
        yield request.param


@pytest.fixture
def skip_llvm_optimization():
    """Compile a third faster, for tests of JAX transformations and XLA passes rather than CPU code generation."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def disable_compilation_cache():
    """JAX cannot serialise an executable that it has loaded from the cache."""
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(autouse=True, scope="module")
def clear_caches_after_module():
    """Thousands of cached executables would exhaust the memory."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that gains one entry for each backend compilation."""
    events = []

    def record_event(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)
