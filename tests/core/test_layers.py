"""The layers of the package, and what each kind of module may import."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["errors", "_common", "_core", "_checks", "shapes", "_ops", "_explain"]


@pytest.mark.quick
@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_earlier_layers(layer):
    paths = [*ROOT.glob(f"jops/{layer}.py"), *ROOT.glob(f"jops/{layer}/**/*.py")]
    imported = {name for path in paths for name in re.findall(r"from jops(?:\.| import )(\w+)", path.read_text())}
    assert paths
    assert imported <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_definitions_do_not_import_faster_implementations():
    paths = [*ROOT.glob("jops/_ops/*/api.py"), *ROOT.glob("jops/_ops/*/ops.py")]
    pattern = r"^from jops\._ops\.\w+(\.| import )(cpu|accelerator)"
    assert paths
    assert [path for path in paths if re.search(pattern, path.read_text(), re.MULTILINE)] == []


def test_only_one_module_uses_jax_internals():
    pattern = r"jax\._src|_getframe|\bmlir\b|fancy_primitive_batchers"
    paths = [path.name for path in ROOT.glob("jops/**/*.py") if re.search(pattern, path.read_text(), re.MULTILINE)]
    assert paths == ["jax_internals.py"]


def test_import_starts_no_backend_and_keeps_builtin_set():
    # With no such platform, starting a backend fails.
    program = "import jax; jax.config.update('jax_platforms', 'none'); from jops import *; assert set() == {*()}"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
