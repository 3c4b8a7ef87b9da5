import jax
import jax.numpy as jnp
import numpy as np

import jops
from benchmarks.libraries import TORCH_DEVICE, torch
from benchmarks.registry import FLOAT_DTYPES, Case, register_benchmark

# Each is (segment_count, max_length, feature_shape).
SEGMENT_VARIANTS = dict(
    graphs=(2000, 50, (64,)), documents=(3000, 1000, ()), short=(300_000, 8, ()), heads=(10_000, 26, (16,))
)


def draw_packed_segments(generator, variant_name):
    segment_count, max_length, feature_shape = SEGMENT_VARIANTS[variant_name]
    if generator.is_small:
        max_length = 8
    segment_count = generator.draw_size(segment_count, min_size=2)
    lengths = generator.rng.integers(1, max_length + 1, segment_count).astype(np.int32)
    return generator.draw_array(int(lengths.sum()), *feature_shape), lengths


def compute_segment_ids(x, lengths):
    return jnp.repeat(jnp.arange(len(lengths)), lengths, total_repeat_length=len(x))


def compute_stock_reduction(reduce, x, ids, segment_count):
    return getattr(jax.ops, f"segment_{reduce}")(x, ids, segment_count, indices_are_sorted=True)


def compute_stock_softmax(x, ids, segment_count):
    exponentials = jnp.exp(x - jax.lax.stop_gradient(compute_stock_reduction("max", x, ids, segment_count))[ids])
    return exponentials / compute_stock_reduction("sum", exponentials, ids, segment_count)[ids]


def compute_stock_cumsum(x, ids, lengths):
    """Subtracts each segment's prefix from a global cumulative sum. It is fast, but prone to cancellation."""
    totals = jnp.cumsum(x, 0, "float32")
    return (totals - (totals - x)[(jnp.cumsum(lengths) - lengths)[ids]]).astype(x.dtype)


@register_benchmark(
    "segment ops",
    "segment",
    dtypes=FLOAT_DTYPES,
    **{
        f"{reduce}_{variant_name}": (reduce, variant_name)
        for reduce in ("sum", "max")
        for variant_name in SEGMENT_VARIANTS
    },
)
def make_segment_case(generator, variant):
    reduce, variant_name = variant
    x, lengths = draw_packed_segments(generator, variant_name)
    return Case(
        (generator.remove_ties(x) if reduce == "max" else x, lengths),
        lambda x, lengths: jops.segment_reduce(x, lengths, reduce),
        lambda x, lengths: compute_stock_reduction(
            reduce, x.astype("float32"), compute_segment_ids(x, lengths), len(lengths)
        ).astype(x.dtype),
        lambda x, lengths: (np.add if reduce == "sum" else np.maximum).reduceat(x, np.cumsum(lengths) - lengths),
        lambda x, lengths: torch.segment_reduce(x, reduce, lengths=lengths),
    )


@register_benchmark("segment ops", "softmax", dtypes=FLOAT_DTYPES, **{name: name for name in SEGMENT_VARIANTS})
def make_softmax_case(generator, variant):
    def run_torch(x, lengths):
        def reduce_and_broadcast(reduce, x):
            return torch.repeat_interleave(
                torch.segment_reduce(x, reduce, lengths=lengths), lengths, 0, output_size=len(x)
            )

        exponentials = (x - reduce_and_broadcast("max", x.detach())).exp()
        return exponentials / reduce_and_broadcast("sum", exponentials)

    return Case(
        draw_packed_segments(generator, variant),
        jops.segment_softmax,
        lambda x, lengths: compute_stock_softmax(
            x.astype("float32"), compute_segment_ids(x, lengths), len(lengths)
        ).astype(x.dtype),
        None,
        run_torch,
    )


@register_benchmark("segment ops", "cumsum", dtypes=FLOAT_DTYPES, documents="documents", short="short")
def make_cumsum_case(generator, variant):
    def run_numpy(x, lengths):
        totals = np.cumsum(x)
        return totals - np.repeat((totals - x)[np.cumsum(lengths) - lengths], lengths)

    x, lengths = draw_packed_segments(generator, variant)
    centred = x - x.dtype.type(1.5)  # zero mean, so that the baselines' cumulative sums keep their precision
    return Case(
        (centred, lengths),
        jops.segment_cumsum,
        lambda x, lengths: compute_stock_cumsum(x, compute_segment_ids(x, lengths), lengths),
        run_numpy,
    )


@register_benchmark("collation", "collate", modes=("eager",), dtypes=("int32",))
def make_collate_case(generator):
    """Converts a list of host sequences to a padded batch."""
    sequences = [
        generator.draw_array(length)
        for length in generator.rng.integers(1, 513, generator.draw_size(64, 0.5, min_size=2))
    ]
    tensors = torch and [torch.tensor(x) for x in sequences]
    max_length = max(map(len, sequences))
    size = 512 * len(sequences)

    def run_numpy():
        out = np.zeros((len(sequences), max_length), generator.dtype)
        for target, x in zip(out, sequences, strict=True):
            target[: len(x)] = x
        return out

    return Case(
        (),
        lambda: jops.unpack(*jops.from_sequences(sequences, size), max_length),
        [],
        run_numpy,
        lambda: torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True).to(TORCH_DEVICE),
    )
