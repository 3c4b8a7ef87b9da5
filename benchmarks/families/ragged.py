import jax.numpy as jnp
import numpy as np

import jops
from benchmarks.libraries import TORCH_DEVICE, torch
from benchmarks.registry import Case, register_benchmark

INDEX_OPTIONS = dict(modes=("eager", "jit", "vmap"), dtypes=("int32",))

# Each is (the default number of counts, the function that draws them).
COUNT_DISTRIBUTIONS = dict(
    short=(700_000, lambda rng, n: rng.integers(0, 9, n)),
    geometric=(700_000, lambda rng, n: rng.geometric(0.3, n) - 1),
    sparse=(2_000_000, lambda rng, n: (rng.random(n) < 0.05) * rng.integers(1, 20, n)),
    mask=(2_000_000, lambda rng, n: rng.integers(0, 2, n)),
    skewed=(300_000, lambda rng, n: np.minimum(rng.zipf(2.0, n), 20_000)),
    graphs=(50_000, lambda rng, n: rng.integers(5, 50, n)),
    long=(10_000, lambda rng, n: rng.integers(0, 513, n)),
)


def draw_counts(generator, distribution, size_divisor=1):
    default_size, draw_values = COUNT_DISTRIBUTIONS[distribution]
    values = draw_values(generator.rng, generator.draw_size(default_size / size_divisor, min_size=3)).astype(np.int32)
    values[0] += 1
    return values, int(values.sum())


@register_benchmark(
    "repeat_indices", "indices", **INDEX_OPTIONS, **{distribution: distribution for distribution in COUNT_DISTRIBUTIONS}
)
def make_indices_case(generator, variant):
    repeats, size = draw_counts(generator, variant)
    ids = np.arange(len(repeats), dtype=np.int32)
    return Case(
        (repeats,),
        lambda repeats: jops.repeat_indices(repeats, size=size),
        lambda repeats: jnp.repeat(jnp.arange(len(repeats)), repeats, total_repeat_length=size),
        lambda repeats: np.repeat(ids, repeats),
        lambda repeats: torch.repeat_interleave(repeats, output_size=size),
    )


@register_benchmark("segments", "segments", **INDEX_OPTIONS, short="short", graphs="graphs", long="long")
def make_segments_case(generator, variant):
    lengths, size = draw_counts(generator, variant)

    def run_stock(lengths):
        offsets = jnp.pad(jnp.cumsum(lengths, 0, dtype=jnp.int32), (1, 0))
        ids = jnp.repeat(jnp.arange(len(lengths)), lengths, total_repeat_length=size)
        starts = offsets[:-1][ids]
        return ids, jnp.arange(size, dtype=jnp.int32) - starts, ids < len(lengths), offsets

    def run_numpy(lengths):
        offsets = np.pad(np.cumsum(lengths, 0, dtype=np.int32), (1, 0))
        ids = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        starts = np.repeat(offsets[:-1], lengths)
        return ids, np.arange(size, dtype=np.int32) - starts, ids < len(lengths), offsets

    def run_torch(lengths):
        offsets = torch.nn.functional.pad(torch.cumsum(lengths, 0, dtype=torch.int32), (1, 0))
        ids = torch.repeat_interleave(lengths, output_size=size)
        starts = offsets[:-1][ids]
        return ids, torch.arange(size, dtype=torch.int32, device=TORCH_DEVICE) - starts, ids < len(lengths), offsets

    return Case((lengths,), lambda lengths: tuple(jops.segments(lengths, size)), run_stock, run_numpy, run_torch)


def make_repeat_case(x, repeats):
    size = int(repeats.sum())
    return Case(
        (x, repeats),
        lambda x, repeats: jops.repeat_interleave(x, repeats, 0, size=size),
        lambda x, repeats: jnp.repeat(x, repeats, 0, total_repeat_length=size),
        lambda x, repeats: np.repeat(x, repeats, 0),
        lambda x, repeats: torch.repeat_interleave(x, repeats, 0, output_size=size),
    )


@register_benchmark(
    "repeat_interleave",
    "interleave",
    narrow=("short", ()),
    sparse=("sparse", ()),
    mask=("mask", ()),
    skewed=("skewed", (8,)),
    regulator=("short", (256,)),
)
def make_interleave_case(generator, variant):
    distribution, feature_shape = variant
    repeats, _ = draw_counts(generator, distribution, size_divisor=np.prod(feature_shape))
    return make_repeat_case(generator.draw_array(len(repeats), *feature_shape), repeats)


@register_benchmark("repeat_interleave", "expert_routing")
def make_expert_routing_case(generator):
    token_count = generator.draw_size(65_536)
    expert_probabilities = generator.rng.dirichlet(np.full(64, 0.3))
    token_counts = generator.rng.multinomial(token_count, expert_probabilities).astype(np.int32)
    return make_repeat_case(generator.draw_array(64, 48), token_counts)


@register_benchmark("repeat_interleave", "grouped_query_heads")
def make_grouped_query_heads_case(generator):
    return Case(
        (generator.draw_array(generator.draw_size(2, 0.3), 8, generator.draw_size(512, 0.7), 128),),
        lambda x: jops.repeat_interleave(x, 4, 1),
        lambda x: jnp.repeat(x, 4, 1),
        lambda x: np.repeat(x, 4, 1),
        lambda x: torch.repeat_interleave(x, 4, 1),
    )


# Each is (sequence_count, max_length, feature_shape).
SEQUENCE_VARIANTS = dict(tokens=(1024, 2048, ()), short=(100_000, 20, ()), features=(128, 256, (96,)))


def draw_sequences(generator, sequence_count, max_length, feature_shape):
    max_length = 16 if generator.is_small else max_length
    sequence_count = generator.draw_size(sequence_count, min_size=2)
    lengths = generator.rng.integers(1, max_length + 1, sequence_count).astype(np.int32)
    return lengths, max_length, int(lengths.sum()), feature_shape


@register_benchmark("pack", "pack", **SEQUENCE_VARIANTS)
def make_pack_case(generator, variant):
    lengths, max_length, size, feature_shape = draw_sequences(generator, *variant)

    def run_stock(x, lengths):
        ids = jnp.repeat(jnp.arange(len(lengths)), lengths, total_repeat_length=size)
        return x[ids, jnp.arange(size) - (jnp.cumsum(lengths) - lengths)[ids]]

    def run_numpy(x, lengths):
        if max_length > 99:
            return np.concatenate([sequence[:length] for sequence, length in zip(x, lengths, strict=True)])
        return x[np.arange(max_length) < lengths[:, None]]

    return Case(
        (generator.draw_array(len(lengths), max_length, *feature_shape), lengths),
        lambda x, lengths: jops.pack(x, lengths, size),
        run_stock,
        run_numpy,
        lambda x, lengths: x[torch.arange(max_length, device=x.device) < lengths[:, None]],
    )


@register_benchmark("pack", "unpack", **SEQUENCE_VARIANTS)
def make_unpack_case(generator, variant):
    lengths, max_length, size, feature_shape = draw_sequences(generator, *variant)
    shape = (len(lengths), max_length, *feature_shape)

    def run_stock(packed, lengths):
        positions = jnp.arange(max_length)
        indices = jnp.where(positions < lengths[:, None], (jnp.cumsum(lengths) - lengths)[:, None] + positions, size)
        return packed.at[indices].get(mode="fill", fill_value=0)

    def run_numpy(packed, lengths):
        out = np.zeros(shape, packed.dtype)
        if max_length > 99:
            for target, end, length in zip(out, np.cumsum(lengths).tolist(), lengths.tolist(), strict=True):
                target[:length] = packed[end - length : end]
        else:
            out[np.arange(max_length) < lengths[:, None]] = packed
        return out

    return Case(
        (generator.draw_array(size, *feature_shape), lengths),
        lambda packed, lengths: jops.unpack(packed, lengths, max_length),
        run_stock,
        run_numpy,
        lambda packed, lengths: packed.new_zeros(shape).index_put(
            (torch.arange(max_length, device=lengths.device) < lengths[:, None],), packed
        ),
    )
