"""Slow, simple NumPy implementations of the ops, with the same signatures. This module does not import jops."""

import itertools
import warnings
from types import SimpleNamespace

import jax
import numpy as np
from scipy import special, stats


def _compute_flat_indices(shape, stride, offset):
    shape = np.atleast_1d(shape).astype(int)
    if stride is None:
        return offset + np.arange(shape.prod()).reshape(shape)
    flat_indices = [
        offset + sum(i * s for i, s in zip(index, np.atleast_1d(stride), strict=True)) for index in np.ndindex(*shape)
    ]
    return np.array(flat_indices, int).reshape(shape)


def _make_filled(shape, value, dtype):
    return np.full(shape, np.asarray(value).astype(dtype), dtype)


def as_strided(x, shape, stride, offset=0):
    flat_indices = _compute_flat_indices(shape, stride, int(offset))
    assert flat_indices.min(initial=0) >= 0
    return x.ravel()[flat_indices]


def set(x, source=None, shape=None, stride=None, offset=0):
    if shape is None:
        shape = (0,) if source is None else source.shape
    if source is None or source.size == 0:
        max_index = _compute_flat_indices(shape, stride, int(offset)).max(initial=0)
        source = np.concatenate([x.ravel(), np.zeros(max_index + 1, x.dtype)])
    return as_strided(source, shape, stride, offset)


def as_strided_scatter(x, src, shape, stride, offset=0, reduce=None):
    out = x.flatten()
    flat_indices = _compute_flat_indices(shape, stride, int(offset))
    if reduce:
        np.add.at(out, flat_indices, src)
    else:
        out[flat_indices] = src
    return out.reshape(x.shape)


def _broadcast_per_axis(value, axes):
    return np.broadcast_to(value, len(axes)).tolist()


def _compute_pad_widths(padding, axis, lengths, size, step, dilation):
    """(before, after) for each axis."""
    is_per_axis = np.ndim(axis) and isinstance(padding, tuple | list)
    axis_paddings = (list(padding) * len(lengths))[: len(lengths)] if is_per_axis else [padding] * len(lengths)
    widths = []
    for pad, length, n, axis_step, axis_dilation in zip(
        axis_paddings, lengths, *(_broadcast_per_axis(v, lengths) for v in (size, step, dilation)), strict=True
    ):
        span = (n - 1) * axis_dilation + 1
        if pad == "same":
            (pad,) = jax.lax.padtype_to_pads([length], [span], [axis_step], "SAME")
        elif pad == "causal":
            pad = span - 1, 0
        elif pad == "cover":
            pad = 0, next(k for k in itertools.count() if length + k >= span and (length + k - span) % axis_step == 0)
        widths.append(np.broadcast_to(pad, 2).tolist())
    return widths


def unfold(x, axis, size, step=1, dilation=1, padding=0, padding_mode="constant", fill_value=0):
    if x.ndim == 0:
        return x.reshape(1)[:size]
    axes = [a % x.ndim for a in np.atleast_1d(axis)]
    for a, (before, after) in zip(
        axes, _compute_pad_widths(padding, axis, [x.shape[a] for a in axes], size, step, dilation), strict=True
    ):
        if padding_mode == "constant":
            x = constant_pad_nd(x, [0, 0] * (x.ndim - 1 - a) + [before, after], fill_value)
        else:
            x = np.pad(x, [(before, after) if i == a else (0, 0) for i in range(x.ndim)], padding_mode)
    for a, n, axis_step, axis_dilation in zip(
        axes,
        _broadcast_per_axis(size, axes),
        _broadcast_per_axis(step, axes),
        _broadcast_per_axis(dilation, axes),
        strict=True,
    ):
        starts = np.arange(0, x.shape[a] - ((n - 1) * axis_dilation + 1 if n else 0) + 1, axis_step)
        x = np.moveaxis(np.take(x, starts[:, None] + np.arange(n) * axis_dilation, a), a + 1, -1)
    return x


def fold(windows, axis, step=1, length=None, dilation=1, padding=0, reduce="sum", weights=None):
    rank = windows.ndim - np.size(axis)
    axes = [a % rank for a in np.atleast_1d(axis)]
    steps = _broadcast_per_axis(step, axes)
    dilations = _broadcast_per_axis(dilation, axes)
    shape = list(windows.shape[:rank])
    widths = _compute_pad_widths(padding, axis, _broadcast_per_axis(length, axes), windows.shape[rank:], step, dilation)
    for k, a in enumerate(axes):
        covered_length = (shape[a] - 1) * steps[k] + (windows.shape[rank + k] - 1) * dilations[k] + 1 if shape[a] else 0
        shape[a] = covered_length - sum(widths[k]) if length is None else _broadcast_per_axis(length, axes)[k]
    dtype = _get_mean_dtype(windows.dtype) if reduce == "mean" or weights is not None else windows.dtype
    scales = np.ones(windows.shape[rank:], bool) if weights is None else np.float64(weights)
    total = np.zeros(shape, dtype)
    weight_sum = np.zeros(shape)
    for index in np.ndindex(*windows.shape):
        output_index = list(index[:rank])
        for k, a in enumerate(axes):
            output_index[a] = output_index[a] * steps[k] + index[rank + k] * dilations[k] - widths[k][0]
        if all(0 <= i < n for i, n in zip(output_index, shape, strict=True)):
            total[tuple(output_index)] += windows[index] * scales[index[rank:]]
            weight_sum[tuple(output_index)] += scales[index[rank:]]
    return total if reduce == "sum" else (total / np.where(weight_sum, weight_sum, 1)).astype(dtype)


def im2col(x, size, step=1, dilation=1, padding=0):
    axes = tuple(range(2, x.ndim))
    windows = np.moveaxis(unfold(x, axes, size, step, dilation, padding), axes, [a - x.ndim for a in axes])
    return windows.reshape(len(x), np.prod(windows.shape[1 : x.ndim]), np.prod(windows.shape[x.ndim :]))


def col2im(columns, shape, size, step=1, dilation=1, padding=0):
    out = np.zeros((len(columns), columns.shape[1] // np.prod(_broadcast_per_axis(size, shape)), *shape), columns.dtype)
    flat_indices = im2col(np.arange(1, out.size + 1).reshape(out.shape), size, step, dilation, padding)
    np.add.at(out.reshape(-1), flat_indices[flat_indices > 0] - 1, columns[flat_indices > 0])
    return out


def _get_mean_dtype(dtype):
    if dtype.kind not in "biu":
        return dtype
    return np.float64 if dtype.itemsize == 8 else np.float32


def _get_sum_dtype(dtype):
    return jax.eval_shape(jax.numpy.sum, np.zeros(1, dtype)).dtype


def rolling(x, axis, size, step=1, dilation=1, padding=0, reduce="mean", min_count=None, ddof=0):
    promoted = x.astype(complex if x.dtype.kind == "c" else float)
    windows, is_present = (unfold(v, axis, size, step, dilation, padding) for v in (promoted, np.ones(x.shape, bool)))
    axes = tuple(range(x.ndim, windows.ndim))
    is_present = is_present if min_count is None else is_present & ~np.isnan(windows)
    options = {
        "max": dict(initial=-np.inf),
        "min": dict(initial=np.inf),
        "var": dict(ddof=ddof),
        "std": dict(ddof=ddof),
    }
    with warnings.catch_warnings(action="ignore"):
        result = getattr(np, reduce)(windows, axes, where=is_present, **options.get(reduce, {}))
    if min_count is not None:
        result = np.where(is_present.sum(axes) >= max(min_count, reduce != "sum"), result, np.nan)
    if reduce in ("var", "std"):
        real_dtype = np.zeros(1, _get_mean_dtype(x.dtype)).real.dtype
        return np.where(is_present.sum(axes) > ddof, result, np.nan).astype(real_dtype)
    if reduce == "mean" or min_count is not None:
        return result.astype(_get_mean_dtype(x.dtype))
    return result.astype(_get_sum_dtype(x.dtype) if reduce == "sum" else x.dtype)


def pad_to(x, shape, value=0, offset=0):
    out_shape = [length if target is None else target for length, target in zip(x.shape, shape, strict=True)]
    out = _make_filled(out_shape, value, x.dtype)
    starts = _broadcast_per_axis(offset, x.shape)
    out[tuple(slice(start, start + length) for start, length in zip(starts, x.shape, strict=True))] = x
    return out


def constant_pad_nd(x, pad, value=0):
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    cropped = x[(*(slice(max(-a, 0), n - max(-b, 0)) for n, (a, b) in zip(x.shape, pairs, strict=True)), ...)]
    return pad_to(
        cropped, [n + a + b for n, (a, b) in zip(x.shape, pairs, strict=True)], value, [max(a, 0) for a, _ in pairs]
    )


def pad_to_multiple(x, multiple, axis=-1, value=0):
    shape = list(x.shape)
    axes = np.atleast_1d(axis)
    for a, axis_multiple in zip(axes, _broadcast_per_axis(multiple, axes), strict=True):
        shape[a] += -shape[a] % axis_multiple
    return pad_to(x, shape, value)


def repeat_interleave(x, repeats, axis=None, size=None, fill_value=0):
    out = np.repeat(x, np.asarray(repeats, int), axis)
    shape = list(out.shape)
    shape[axis or 0] = shape[axis or 0] if size is None else size
    return pad_to(out, shape, fill_value)


def repeat_indices(repeats, size=None, dtype=None):
    dtype = dtype or (np.int64 if repeats.dtype == np.int64 else np.int32)
    return repeat_interleave(np.arange(len(repeats), dtype=dtype), repeats, 0, size, len(repeats))


def segments(lengths, size=None):
    ids = repeat_indices(lengths, size)
    positions = pad_to(np.array([k for n in lengths for k in range(n)], ids.dtype), ids.shape)
    return ids, positions, ids < len(lengths), np.cumsum([0, *lengths.tolist()]).astype(ids.dtype)


def _split_segments(flat, lengths):
    return np.split(flat, np.cumsum(lengths, dtype=int))[:-1]


def pack(x, lengths, size=None, fill_value=0, side="right"):
    flat = x[np.arange(x.shape[1])[:: 1 if side == "right" else -1] < lengths[:, None]]
    return pad_to(flat, [size, *flat.shape[1:]], fill_value)


def unpack(flat, lengths, max_length=None, fill_value=0, side="right", truncate=False):
    width = lengths.max(initial=0) if max_length is None else max_length
    out = _make_filled((len(lengths), width, *flat.shape[1:]), fill_value, flat.dtype)
    for row, segment in zip(out, _split_segments(flat, lengths), strict=True):
        if truncate == "left":
            segment = segment[max(len(segment) - width, 0) :]
        elif truncate:
            segment = segment[:width]
        row[slice(len(segment)) if side == "right" else slice(width - len(segment), None)] = segment
    return out


def _list_segment_indices(size, lengths, segment_ids=None, num_segments=None):
    if segment_ids is None:
        return _split_segments(np.arange(size), [size] if lengths is None else lengths)
    count = max(segment_ids, default=-1) + 1 if num_segments is None else num_segments
    return [np.flatnonzero(np.asarray(segment_ids) == segment) for segment in range(count)]


def _widen_to_64_bits(x):
    return x.astype(complex if x.dtype.kind == "c" else float)


def _reduce_segment(x, indices, reduce, ddof):
    if reduce in ("argmax", "argmin"):
        return indices[getattr(np, reduce)(x[indices], axis=0)]
    if reduce in ("var", "std"):
        return getattr(np, reduce)(x[indices], axis=0, ddof=ddof) if len(indices) > ddof else np.nan
    return getattr(special if reduce == "logsumexp" else np, reduce)(x[indices], axis=0)


def segment_reduce(x, lengths=None, reduce="sum", segment_ids=None, num_segments=None, axis=0, ddof=0, fill_value=None):
    x = np.moveaxis(x, axis, 0)
    sum_dtype, mean_dtype, index_dtype = (
        _get_sum_dtype(x.dtype),
        _get_mean_dtype(x.dtype),
        _get_sum_dtype(np.dtype("i")),
    )
    real_dtype = np.zeros((), mean_dtype).real.dtype
    dtype = dict(sum=sum_dtype, prod=sum_dtype, max=x.dtype, min=x.dtype, var=real_dtype, std=real_dtype)
    dtype = (dtype | dict(argmax=index_dtype, argmin=index_dtype)).get(reduce, mean_dtype)
    limits = np.iinfo(dtype) if np.dtype(dtype).kind in "iu" else SimpleNamespace(min=-np.inf, max=np.inf)
    if fill_value is None:
        defaults = dict(sum=0, prod=1, mean=0, var=np.nan, std=np.nan, min=limits.max, argmax=len(x), argmin=len(x))
        fill_value = defaults.get(reduce, limits.min)
    segments = _list_segment_indices(len(x), lengths, segment_ids, num_segments)
    out = _make_filled((len(segments), *x.shape[1:]), fill_value, dtype)
    values = _widen_to_64_bits(x)
    for segment, indices in enumerate(segments):
        if len(indices):
            out[segment] = _reduce_segment(values, indices, reduce, ddof)
    return np.moveaxis(out, 0, axis)


def segment_softmax(x, lengths=None, segment_ids=None, num_segments=None, axis=0):
    x = np.moveaxis(x, axis, 0)
    out = np.zeros(x.shape, _get_mean_dtype(x.dtype))
    for indices in _list_segment_indices(len(x), lengths, segment_ids, num_segments):
        if len(indices):
            out[indices] = special.softmax(_widen_to_64_bits(x[indices]), 0)
    return np.moveaxis(out, 0, axis)


def segment_cumsum(x, lengths=None, decay=None, reverse=False, axis=0):
    dtype = _get_sum_dtype(x.dtype) if decay is None else _get_mean_dtype(x.dtype)
    x = np.moveaxis(_widen_to_64_bits(x), axis, 0)
    decay = np.asarray(1 if decay is None else decay)
    decay = np.moveaxis(decay, axis, 0) if decay.ndim == x.ndim else decay.reshape(-1, *[1] * (x.ndim - 1))
    decay = np.broadcast_to(decay, x.shape)
    out = np.zeros_like(x)
    for indices in _list_segment_indices(len(x), lengths):
        indices = indices[::-1] if reverse else indices
        out[indices] = x[indices]
        for previous, index in itertools.pairwise(indices):
            out[index] += decay[index] * np.where(decay[index] == 0, 0, out[previous])
    return np.moveaxis(out, 0, axis).astype(dtype)


def group_by(segment_ids, num_segments=None):
    groups = _list_segment_indices(len(segment_ids), None, segment_ids, num_segments)
    order = np.argsort(segment_ids, kind="stable")
    return np.int32(order), np.int32(np.argsort(order)), np.int32([len(group) for group in groups])


def run_lengths(x, size=None, fill_value=0):
    runs = [list(run) for _, run in itertools.groupby(range(len(x)), lambda index: x[index])]
    size = len(runs) if size is None else size
    values = x[[run[0] for run in runs]]
    return pad_to(values, [size], fill_value), pad_to(np.int32([len(run) for run in runs]), [size])


def full(shape, value, dtype=None):
    return _make_filled(shape, value, dtype or np.asarray(value).dtype)


def empty(shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def assign_value(values, shape, dtype=None):
    return np.asarray(values).astype(dtype or values.dtype).reshape(shape)


def int_array(values, dtype=int):
    return np.asarray(values, dtype).reshape(-1)


def shape_broadcast(x_shape, y_shape):
    return np.array(np.broadcast_shapes(tuple(x_shape), tuple(y_shape)), np.result_type(x_shape, y_shape))


def eye(rows, cols=None, dtype=np.float32, offset=0):
    return np.eye(rows, None if cols == -1 else cols, max(min(offset, 10**9), -(10**9)), dtype)


def _make_triangle_mask(rows, cols, offset, upper):
    cols = rows if cols is None else cols
    mask = [c >= r + offset if upper else c <= r + offset for r in range(rows) for c in range(cols)]
    return np.array(mask, bool).reshape(rows, cols)


def tril_indices(rows, cols=None, offset=0, dtype=np.int32):
    return np.array(_make_triangle_mask(rows, cols, offset, False).nonzero(), dtype)


def triu_indices(rows, cols=None, offset=0, dtype=np.int32):
    return np.array(_make_triangle_mask(rows, cols, offset, True).nonzero(), dtype)


def pack_triangle(x, offset=0, upper=False):
    return x[..., _make_triangle_mask(*x.shape[-2:], offset, upper)]


def unpack_triangle(flat, rows, cols=None, offset=0, upper=False, fill_value=0):
    mask = _make_triangle_mask(rows, cols, offset, upper)
    out = _make_filled(flat.shape[:-1] + mask.shape, fill_value, flat.dtype)
    out[..., mask] = flat
    return out


def compute_philox_block(key, counter):
    """Philox4x32-10 on Python ints."""
    (k0, k1) = key
    (a, b, c, d) = counter
    for _ in range(10):
        (high0, low0) = divmod(a * 0xD2511F53, 2**32)
        (high1, low1) = divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def generate_words(key, start, count):
    """Words `start` to `start + count` of the stream of an int seed or a raw key."""
    words = key.tolist() if np.ndim(key) else divmod(key, 2**32)
    return [
        compute_philox_block(words, (i // 4 % 2**32, i // 4 >> 32, 0, 0))[i % 4] for i in range(start, start + count)
    ]


def _generate_words(key, shape, words_per_value=1):
    """Random words as Python ints, with shape `(words_per_value, *shape)`."""
    shape = np.atleast_1d(shape).astype(int)
    return np.moveaxis(
        np.array(generate_words(key, 0, shape.prod() * words_per_value), object).reshape(*shape, words_per_value), -1, 0
    )


def _generate_quantiles(key, shape, words_per_value=1):
    return (_generate_words(key, shape, words_per_value).astype(float) + 0.5) / 2**32


def uniform(key, shape, low=0, high=1, dtype=np.float32):
    exact = low + (_generate_words(key, shape) >> 8).astype(float)[0] / 2**24 * (np.float64(high) - low)
    nearest = np.asarray(exact).astype(jax.numpy.dtype(dtype))
    rounded_up = (nearest.astype(float) > exact) & (nearest.itemsize == 2)
    return np.where(rounded_up, np.nextafter(nearest, nearest.dtype.type(-np.inf)), nearest)


def gaussian(key, shape, mean=0, std=1, dtype=np.float32):
    if np.dtype(dtype).kind == "c":
        real, imag = stats.norm.ppf(_generate_quantiles(key, shape, 2))
        return np.asarray(mean + std * (real + 1j * imag) / 2**0.5, dtype)
    return np.asarray(mean + std * stats.norm.ppf(_generate_quantiles(key, shape)[0]), dtype)


def truncated_gaussian(key, shape, mean=0, std=1, low=None, high=None, dtype=np.float32):
    a = -2 if low is None else (np.float64(low) - mean) / std
    b = 2 if high is None else (np.float64(high) - mean) / std
    return np.asarray(mean + std * stats.truncnorm.ppf(_generate_quantiles(key, shape)[0], a, b), dtype)


def randint(key, shape, low, high, dtype=np.int32):
    (high_word, low_word), low, high = (
        _generate_words(key, shape, 2),
        *(np.asarray(bound).astype(object) for bound in (low, high)),
    )
    return np.asarray(low + ((high_word << 32 | low_word) * (high - low) >> 64)).astype(dtype)


def randperm(key, n, k=None, dtype=np.int32):
    """Fisher-Yates. A full permutation applies the swaps in reverse order."""
    count = n if k is None else k
    words = generate_words(key, 0, 2 * count)
    permutation = {}
    for i in reversed(range(n)) if k is None else range(k):
        j = i + ((words[2 * i] << 32 | words[2 * i + 1]) * (n - i) >> 64)
        permutation[i], permutation[j] = permutation.get(j, j), permutation.get(i, i)
    return np.array([permutation[i] for i in range(count)], dtype)
