"""Public signatures show type aliases by name."""

import inspect
import pydoc
import re

import pytest

import jops

FUNCTIONS = {name: value for name in [*jops.__all__, "set"] if inspect.isfunction(value := getattr(jops, name))}
FUNCTIONS |= {
    f"shapes.{name}": value for name, value in vars(jops.shapes).items() if callable(value) and name[0] != "_"
}
# Members of `ArrayLike`, `DTypeLike`, `Int`, `Operand` and `Sharding` that no public parameter names directly.
EXPANDED_ALIAS = re.compile(r"\b(number|integer|SupportsDType|Shaped|PartitionSpec)\b")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature_does_not_expand_aliases(name):
    function = FUNCTIONS[name]
    if inspect.isfunction(function):
        help_signature = pydoc.plaintext.document(function).split(" -> ")[0]
        assert not EXPANDED_ALIAS.search(help_signature)
    # Unlike `help` in Python 3.15, IPython and `help` in Python 3.12 evaluate the annotations.
    assert not EXPANDED_ALIAS.search(str(inspect.signature(function)))
