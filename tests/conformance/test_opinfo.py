"""PyTorch's own OpInfo samples, for the ops that jops shares with it."""

import numpy as np
import pytest

import jops

torch = pytest.importorskip("torch")

pytest.importorskip("expecttest")


def call_as_strided(x, shape, stride, storage_offset=None):
    return jops.as_strided(x, shape, stride, storage_offset or 0)


ADAPTERS = {
    "as_strided": call_as_strided,
    "as_strided_scatter": lambda x, src, shape, stride, storage_offset=None: jops.as_strided_scatter(
        x, src, shape, stride, storage_offset or 0
    ),
    "unfold": jops.unfold,
    "constant_pad_nd": jops.constant_pad_nd,
    "repeat_interleave": lambda x, repeats, dim=None, output_size=None: jops.repeat_interleave(
        x, repeats, dim, size=output_size
    ),
    "eye": lambda n, m=None, **_: jops.eye(n, m),
    "full": lambda shape, value, **_: jops.full(shape, value, "float32"),
    "tril_indices": lambda rows, cols, offset=0, **_: jops.tril_indices(rows, cols, offset),
    "triu_indices": lambda rows, cols, offset=0, **_: jops.triu_indices(rows, cols, offset),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_op_matches_pytorch_on_opinfo_samples(name):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (info for info in op_db if info.name == name and not info.variant_test_name)
    samples = list(info.sample_inputs("cpu", torch.int32 if "indices" in name else torch.float32))
    assert samples
    for sample in samples:
        expected = info.op(sample.input, *sample.args, **sample.kwargs)
        np.testing.assert_array_equal(
            ADAPTERS[name](sample.input, *sample.args, **sample.kwargs), expected, strict=True, err_msg=str(sample)
        )
