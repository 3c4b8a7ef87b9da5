"""The valid samples and the error cases of every op, which parametrize the conformance tests.

In a sample, NumPy arrays and scalars are the arguments that may be traced, and `ArraySpec(*shape)` is a data array
whose dtype the test chooses.
"""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jops.errors import ArgumentError, DTypeError, ShapeError

i32, f32, u8 = np.int32, np.float32, np.uint8

nan, inf = float("nan"), float("inf")

KEY = np.array([0, 7], np.uint32)

DTYPE = object()  # placeholder for the dtype under test


class ArraySpec:
    def __init__(self, *shape):
        self.shape = shape


@dataclass
class OpInfo:
    """The test cases of one op.

    Attributes:
        samples: Valid keyword arguments. The first sample is typical, and runs in every dtype.
        trace_time_errors: (overrides of the first sample, exception type, fragment of the message).
        runtime_errors: (overrides with invalid values that may be traced, fragment of the message).
        symbolic: A function from a size, which may be symbolic, to a sample.
        sharded: (sample, the sharded axis of its first argument, the corresponding axis of the result).
        is_linear: The op is linear in its data, so the oracle also gives its derivatives.
        is_data_movement: The op only copies elements, so its results are exact.
    """

    samples: list
    trace_time_errors: list = field(default_factory=list)
    runtime_errors: list = field(default_factory=list)
    symbolic: object = None
    sharded: tuple = ()
    is_linear: bool = True
    is_data_movement: bool = True


def make_int32(*values):
    return np.array(values, i32)


VIEW_TRACE_TIME_ERRORS = [
    (dict(shape=(2, -1)), ShapeError, "shape"),
    (dict(shape=(2.0, 3)), ArgumentError, "shape"),
    (dict(shape=(True, 3)), ArgumentError, "shape"),
    (dict(stride=(1,)), ShapeError, "stride"),
    (dict(stride=(40, 1)), ShapeError, "not bytes"),
    (dict(stride=(2**70, 1)), ShapeError, "stride"),
    (dict(offset=1.0), ArgumentError, "offset"),
    (dict(offset=2**40), ShapeError, "offset"),
]

VIEW_RUNTIME_ERRORS = [
    (dict(offset=i32(-1)), "offset"),
    (dict(offset=i32(20)), "offset"),
    (dict(offset=np.uint32(2**32 - 1)), "offset"),
]

COUNTS = make_int32(2, 0, 3)

# Four segments, of which the second is empty, and padding.
IDS = make_int32(2, 0, 4, 2, 3, 0, 2)

ID_ERRORS = [
    (dict(segment_ids=make_int32(2, 0, 4, 2, 5, 0, 2), num_segments=4), "segment_ids contains 5"),
    (dict(segment_ids=np.int8([2, 0, 4, 2, -1, 0, 2]), num_segments=4), "segment_ids contains -1"),
]

SEGMENT_ID_ERRORS = [(overrides | dict(lengths=None), fragment) for overrides, fragment in ID_ERRORS]


def make_count_errors(name):
    overflowing_counts = make_int32(2**31 - 1, 2**31 - 1, 3)
    excess_cases = [({name: counts}, name) for counts in (overflowing_counts, u8([200, 56, 1]))]
    excess_cases.append(({name: make_int32(4, 4, 4)}, f"{name} add up to 12"))
    return [
        ({name: make_int32(3, -2, 1)}, f"{name} contains -2"),
        ({name: make_int32(4, -2, 4)}, f"{name} contains -2"),
        *excess_cases,
    ]


def make_nonfinite_errors(name):
    return [({name: f32(nan)}, name), ({name: f32(inf)}, name)]


OPS = {
    "as_strided": OpInfo(
        [
            dict(x=ArraySpec(4, 5), shape=(3, 4), stride=(2, 1), offset=i32(3)),
            dict(x=ArraySpec(4, 5), shape=(5, 4), stride=(1, 5)),
            dict(x=ArraySpec(20), shape=(2, 3, 2), stride=(0, -3, 1), offset=u8(9)),
            dict(x=ArraySpec(40), shape=(2, 2), stride=(30, 7), offset=i32(1)),
            dict(x=ArraySpec(3, 8), shape=(3, 3, 4), stride=(8, 2, 1), offset=i32(0)),
            dict(x=ArraySpec(), shape=(), stride=()),
            dict(x=ArraySpec(0), shape=(2, 0), stride=(9, 9), offset=5),
        ],
        [*VIEW_TRACE_TIME_ERRORS, (dict(x="text"), DTypeError, "x"), (dict(x=[[1], [2, 3]]), ShapeError, "x")],
        VIEW_RUNTIME_ERRORS,
        lambda n: dict(x=ArraySpec(2 * n + 6), shape=(n, 4), stride=(2, 1), offset=i32(2)),
        (dict(x=ArraySpec(8, 10), shape=(8, 4, 4), stride=(10, 2, 1)), 0, 0),
    ),
    "set": OpInfo(
        [
            dict(x=ArraySpec(2), source=ArraySpec(20), shape=(3, 4), stride=(2, 1), offset=i32(3)),
            dict(x=ArraySpec(5), source=None, shape=(2, 3), stride=(3, 2), offset=i32(1)),
            dict(x=ArraySpec(5), source=ArraySpec(0), shape=(2, 2), offset=i32(100)),
            dict(x=ArraySpec(0), source=ArraySpec(0, 3), shape=(2, 2)),
            dict(x=ArraySpec(0), source=ArraySpec(3), shape=(), offset=i32(2)),
            dict(x=ArraySpec(0), source=ArraySpec(3), shape=(0, 4), offset=50),
            dict(x=ArraySpec(4), source=ArraySpec(2, 3)),
            dict(x=ArraySpec(4)),
        ],
        [*VIEW_TRACE_TIME_ERRORS, (dict(x=np.zeros(2, i32)), DTypeError, "source")],
        [*VIEW_RUNTIME_ERRORS, (dict(source=None, offset=i32(-1)), "offset")],
        lambda n: dict(x=ArraySpec(n), source=None, shape=(n, 3), offset=i32(1)),
    ),
    "as_strided_scatter": OpInfo(
        [
            dict(x=ArraySpec(4, 5), src=ArraySpec(3, 2), shape=(3, 2), stride=(2, 3), offset=i32(3)),
            dict(x=ArraySpec(4, 5), src=ArraySpec(3, 4), shape=(3, 4), stride=(2, 1), offset=i32(3), reduce="sum"),
            dict(x=ArraySpec(12), src=ArraySpec(3, 2), shape=(3, 2), stride=(-1, 3), offset=i32(4), reduce="sum"),
            dict(x=ArraySpec(3, 3), src=ArraySpec(), shape=(3,), stride=(4,)),
            dict(x=ArraySpec(), src=ArraySpec(), shape=(), stride=()),
            dict(x=ArraySpec(3), src=ArraySpec(0), shape=(0,), stride=(1,)),
        ],
        [
            *VIEW_TRACE_TIME_ERRORS,
            (dict(stride=(1, 2)), ArgumentError, "reduce='sum'"),
            (dict(stride=(0, 1)), ArgumentError, "more than once"),
            (dict(src=np.zeros((2, 3), f32)), ShapeError, "src"),
            (dict(src=np.zeros((3, 2), i32)), DTypeError, "src"),
            (dict(reduce="max"), ArgumentError, "reduce"),
        ],
        VIEW_RUNTIME_ERRORS,
        lambda n: dict(x=ArraySpec(3 * n + 2), src=ArraySpec(n, 2), shape=(n, 2), stride=(3, 1), offset=i32(2)),
        (dict(x=ArraySpec(8, 10), src=ArraySpec(8, 3, 2), shape=(8, 3, 2), stride=(10, 3, 1)), 0, 0),
    ),
    "unfold": OpInfo(
        [
            dict(x=ArraySpec(2, 9), axis=-1, size=4, step=2, padding=(2, 1), fill_value=ArraySpec()),
            dict(x=ArraySpec(5, 6), axis=(0, 1), size=(2, 4), step=3, dilation=(2, 1), padding=("same", "cover")),
            dict(x=ArraySpec(2, 9), axis=-1, size=4, step=2),
            dict(x=ArraySpec(7, 2, 8), axis=(2, 0), size=(3, 2), step=(2, 3), dilation=(1, 2)),
            dict(x=ArraySpec(6, 6), axis=(0, 1), size=3, step=3),
            dict(x=ArraySpec(60), axis=0, size=40),
            dict(x=ArraySpec(), axis=0, size=1),
            dict(x=ArraySpec(0, 4), axis=1, size=2),
            dict(x=ArraySpec(3), axis=0, size=0),
            dict(x=ArraySpec(5, 3), axis=(0, 1), size=3, step=2, padding=[(2, 1), (1, 4)], padding_mode="reflect"),
        ],
        [
            (dict(size=13), ShapeError, "size"),
            (dict(dilation=4), ShapeError, "dilation"),
            (dict(padding=-1), ShapeError, "padding"),
            (dict(padding=(1, 2, 3)), ShapeError, "padding"),
            (dict(padding="reflect"), ArgumentError, "padding"),
            (dict(padding_mode="circular"), ArgumentError, "padding_mode"),
            (dict(padding_mode="edge", fill_value=1), ArgumentError, "fill_value"),
            (dict(x=ArraySpec(2, 0), size=2, padding_mode="wrap", fill_value=0), ShapeError, "empty"),
            (dict(step=0), ShapeError, "step"),
            (dict(axis=2), ShapeError, "axis"),
            (dict(axis=(1, -1)), ShapeError, "twice"),
            (dict(size=(2, 2)), ShapeError, "size"),
        ],
        runtime_errors=[(dict(x=np.zeros((2, 9), u8), fill_value=i32(300)), "fill_value")],
        symbolic=lambda n: dict(x=ArraySpec(n, n + 4), axis=1, size=4, step=3, padding="cover"),
        sharded=(dict(x=ArraySpec(8, 200), axis=1, size=40, step=2, padding="same"), 0, 0),
    ),
    "fold": OpInfo(
        [
            dict(windows=ArraySpec(2, 3, 4), axis=-1, step=2),
            dict(
                windows=ArraySpec(3, 2, 4, 3, 2),
                axis=(2, 0),
                step=(2, 1),
                dilation=(1, 2),
                length=(10, 6),
                reduce="mean",
            ),
            dict(windows=ArraySpec(3, 2), axis=0, step=4, length=12, reduce="mean"),
            dict(windows=ArraySpec(20, 40), axis=0),
            dict(windows=ArraySpec(2, 4, 3), axis=1, step=2, padding=(2, 1)),
            dict(
                windows=ArraySpec(3, 2, 3, 4),
                axis=(0, 1),
                step=2,
                length=(6, 5),
                padding="cover",
                reduce="mean",
                weights=np.hanning(12).reshape(3, 4).tolist(),
            ),
            dict(windows=ArraySpec(2, 2, 3, 3), axis=(0, 1), step=3),
            dict(windows=ArraySpec(0, 3), axis=0, length=4),
        ],
        [
            (dict(length=7), ShapeError, "length"),
            (dict(axis=(0, 1)), ShapeError, "windows"),
            (dict(axis=2), ShapeError, "axis"),
            (dict(reduce="avg"), ArgumentError, "reduce"),
            (dict(padding="same"), ArgumentError, "length"),
            (dict(padding=5), ShapeError, "padding"),
            (dict(weights=[1, 2]), ShapeError, "weights"),
            (dict(weights=[1j] * 4), ArgumentError, "weights"),
        ],
        symbolic=lambda n: dict(windows=ArraySpec(2, n, 4), axis=1, step=3, reduce="mean"),
        sharded=(dict(windows=ArraySpec(5, 8, 4), axis=0, step=2, reduce="mean"), 1, 1),
        is_data_movement=False,
    ),
    "rolling": OpInfo(
        [
            dict(x=ArraySpec(2, 20), axis=1, size=7, step=2),
            dict(x=ArraySpec(9, 12), axis=(1, 0), size=(3, 4), dilation=2, reduce="sum"),
            dict(x=ArraySpec(0, 3), axis=1, size=1),
            dict(x=ArraySpec(2, 12), axis=1, size=9, padding="causal", reduce="sum"),
            dict(x=ArraySpec(2, 12), axis=1, size=4, padding="same"),
            dict(x=ArraySpec(5, 6), axis=(0, 1), size=3, padding="same", reduce="var", ddof=1),
            dict(x=ArraySpec(2, 12), axis=1, size=4, step=2, padding=2, reduce="max", min_count=2),
        ],
        [
            (dict(min_count=8), ArgumentError, "min_count"),
            (dict(ddof=1), ArgumentError, "ddof"),
            (dict(size=0), ShapeError, "size"),
            (dict(x=np.zeros((2, 20), np.complex64), reduce="max"), DTypeError, "x"),
        ],
        symbolic=lambda n: dict(x=ArraySpec(n + 5), axis=0, size=20, step=2, padding="causal", reduce="std"),
        sharded=(dict(x=ArraySpec(8, 20), axis=1, size=5), 0, 0),
        is_data_movement=False,
    ),
    "im2col": OpInfo(
        [
            dict(x=ArraySpec(2, 2, 5, 4), size=(3, 2), step=(2, 1), padding=(1, 0)),
            dict(x=ArraySpec(1, 2, 7), size=3, dilation=2, padding="causal"),
            dict(x=ArraySpec(1, 1, 3, 4, 3), size=2),
            dict(x=ArraySpec(0, 2, 3, 3), size=2),
        ],
        [(dict(x=np.zeros((2, 5, 4), f32)), ShapeError, "batch"), (dict(size=(8, 2)), ShapeError, "size")],
        symbolic=lambda n: dict(x=ArraySpec(2, 3, n + 2, 4), size=3, padding=1),
        sharded=(dict(x=ArraySpec(8, 2, 5, 5), size=3), 0, 0),
    ),
    "col2im": OpInfo(
        [
            dict(columns=ArraySpec(2, 12, 9), shape=(5, 4), size=(3, 2), step=(2, 1), padding=(1, 0)),
            dict(columns=ArraySpec(1, 6, 7), shape=(7,), size=3, dilation=2, padding="causal"),
            dict(columns=ArraySpec(1, 4, 4), shape=(4, 5), size=2, step=2),
        ],
        [(dict(shape=(5, 5)), ShapeError, "columns"), (dict(columns=np.zeros((2, 13, 9), f32)), ShapeError, "columns")],
        symbolic=lambda n: dict(columns=ArraySpec(n, 18, 16), shape=(4, 4), size=3, padding=1),
        sharded=(dict(columns=ArraySpec(8, 18, 9), shape=(5, 5), size=3), 0, 0),
        is_data_movement=False,
    ),
    "constant_pad_nd": OpInfo(
        [
            dict(x=ArraySpec(2, 3, 4), pad=(1, 2, -1, 1), value=ArraySpec()),
            dict(x=ArraySpec(2, 2, 33), pad=(20, 9, 1, 0, 0, 1), value=ArraySpec()),
            dict(x=ArraySpec(2, 13, 3), pad=(0, 0, 2, 1, 1, 0), value=ArraySpec()),
            dict(x=ArraySpec(2, 3), pad=(-3, 2), value=2.5),
            dict(x=ArraySpec(), pad=()),
            dict(x=ArraySpec(0, 2), pad=(0, 0, 1, 1), value=ArraySpec()),
        ],
        [
            (dict(pad=(1, 2, 3)), ShapeError, "pad"),
            (dict(pad=(1,) * 8), ShapeError, "pad"),
            (dict(pad=(-5, 9)), ShapeError, "crops"),
            (dict(pad=((1, 1), (2, 2))), ArgumentError, "flat"),
            (dict(value=1j), ArgumentError, "value"),
            (dict(value=1e300), ArgumentError, "value"),
            (dict(value=[1, 2]), ShapeError, "value"),
            (dict(value=None), DTypeError, "value"),
        ],
        [
            (dict(x=np.zeros((2, 3, 4), u8), value=i32(300)), "value"),
            (dict(x=np.zeros((2, 3, 4), i32), value=f32(nan)), "value"),
            (dict(x=np.zeros((2, 3, 4), np.float16), value=f32(1e10)), "value"),
        ],
        lambda n: dict(x=ArraySpec(n, n + 1), pad=(-1, n, 2, 0), value=ArraySpec()),
        (dict(x=ArraySpec(8, 3), pad=(1, 2), value=1), 0, 0),
    ),
    "pad_to": OpInfo(
        [
            dict(x=ArraySpec(2, 3), shape=(4, 6), value=ArraySpec(), offset=make_int32(1, 3)),
            dict(x=ArraySpec(2, 3), shape=(3, 4), offset=i32(1)),
            dict(x=ArraySpec(3, 33), shape=(5, 40), offset=make_int32(1, 4)),
            dict(x=ArraySpec(2, 0), shape=(None, 2), value=ArraySpec()),
            dict(x=ArraySpec(), shape=()),
        ],
        [
            (dict(shape=(1, 6)), ShapeError, "shape"),
            (dict(shape=(4,)), ShapeError, "shape"),
            (dict(offset=(1, 1, 1)), ShapeError, "offset"),
        ],
        [(dict(offset=make_int32(3, 0)), "offset"), (dict(offset=make_int32(0, -1)), "offset")],
        lambda n: dict(x=ArraySpec(n, 2), shape=(2 * n + 1, None), offset=make_int32(2, 0)),
        (dict(x=ArraySpec(8, 3), shape=(None, 6), offset=(0, 2)), 0, 0),
    ),
    "pad_to_multiple": OpInfo(
        [
            dict(x=ArraySpec(3, 5), multiple=(2, 4), axis=(0, -1), value=ArraySpec()),
            dict(x=ArraySpec(4), multiple=4),
            dict(x=ArraySpec(0), multiple=3),
        ],
        [(dict(multiple=0), ShapeError, "multiple"), (dict(axis=(0, 5)), ShapeError, "axis")],
        symbolic=lambda n: dict(x=ArraySpec(n), multiple=4),
        sharded=(dict(x=ArraySpec(8, 3), multiple=4), 0, 0),
    ),
    "repeat_indices": OpInfo(
        [
            dict(repeats=COUNTS, size=7),
            dict(repeats=u8([200, 0, 100]), size=1500, dtype="int8"),
            dict(repeats=np.arange(300, dtype=i32) % 11, size=1500),
            dict(repeats=make_int32(), size=2),
            dict(repeats=make_int32(0, 0), size=0),
        ],
        [
            (dict(repeats=[1.0, 2.0]), DTypeError, "repeats"),
            (dict(repeats=[[1, 2]]), ShapeError, "vmap"),
            (dict(repeats=[2**40]), ArgumentError, "x64"),
            (dict(repeats=[2**30] * 4, size=None), ShapeError, f"has {2**32} elements"),
            (dict(size=-1), ShapeError, "size"),
            (dict(repeats=[0] * 200, dtype="int8"), ArgumentError, "dtype"),
            (dict(dtype="float32"), DTypeError, "dtype"),
        ],
        make_count_errors("repeats"),
        lambda n: dict(repeats=ArraySpec(n), size=8 * n),
    ),
    "segments": OpInfo(
        [dict(lengths=COUNTS, size=7), dict(lengths=u8([200, 0, 100]), size=300), dict(lengths=make_int32(), size=2)],
        [(dict(size=2.0), ArgumentError, "size")],
        make_count_errors("lengths"),
        lambda n: dict(lengths=ArraySpec(n), size=8 * n),
    ),
    "repeat_interleave": OpInfo(
        [
            dict(x=ArraySpec(2, 3, 2), repeats=COUNTS, axis=-2, size=7, fill_value=ArraySpec()),
            dict(x=ArraySpec(2, 3), repeats=2, axis=0),
            dict(x=ArraySpec(2, 3), repeats=i32(2), size=14, fill_value=ArraySpec()),
            dict(x=ArraySpec(3), repeats=make_int32(0), size=2),
            dict(x=ArraySpec(), repeats=3),
            dict(x=ArraySpec(0, 2), repeats=make_int32(), axis=0, size=2, fill_value=ArraySpec()),
        ],
        [
            (dict(repeats=[1, 2]), ShapeError, "repeats"),
            (dict(repeats=1.5), ArgumentError, "repeats"),
            (dict(axis=3), ShapeError, "axis"),
        ],
        [
            *make_count_errors("repeats"),
            (dict(repeats=i32(3)), "repeats"),
            (dict(repeats=i32(-1)), "repeats"),
            (dict(repeats=i32(2**31 - 1)), "repeats"),
        ],
        lambda n: dict(x=ArraySpec(n, 2), repeats=i32(2), axis=0, size=2 * n + 1),
        (dict(x=ArraySpec(8, 3, 2), repeats=COUNTS, axis=1, size=7), 0, 0),
    ),
    "pack": OpInfo(
        [
            dict(x=ArraySpec(3, 4), lengths=COUNTS, size=7, fill_value=ArraySpec()),
            dict(x=ArraySpec(3, 3, 40), lengths=u8(COUNTS), size=5),
            dict(x=ArraySpec(0, 3), lengths=make_int32(), size=2),
            dict(x=ArraySpec(3, 4), lengths=COUNTS, size=7, side="left"),
            dict(x=ArraySpec(3, 4, 2), lengths=COUNTS, size=5, side="left"),
            dict(x=ArraySpec(2, 0), lengths=make_int32(0, 0), size=1, fill_value=ArraySpec()),
        ],
        [
            (dict(x=[[1], [], [2, 3]]), ShapeError, "from_sequences"),
            (dict(side="top"), ArgumentError, "side"),
            (dict(lengths=[1, 2]), ShapeError, "lengths"),
            (dict(x=np.zeros(3, f32)), ShapeError, "x"),
        ],
        [*make_count_errors("lengths"), (dict(lengths=make_int32(5, 0, 0)), "max_length")],
        lambda n: dict(x=ArraySpec(3, n + 3, 2), lengths=COUNTS, size=n + 5),
        (dict(x=ArraySpec(3, 4, 8), lengths=COUNTS, size=7), 2, 1),
    ),
    "unpack": OpInfo(
        [
            dict(flat=ArraySpec(7), lengths=COUNTS, max_length=4, fill_value=ArraySpec()),
            dict(flat=ArraySpec(5, 40), lengths=u8(COUNTS), max_length=3),
            dict(flat=ArraySpec(0), lengths=make_int32(0, 0), max_length=2, fill_value=ArraySpec()),
            dict(flat=ArraySpec(2), lengths=make_int32(), max_length=2),
            dict(flat=ArraySpec(9), lengths=make_int32(5, 1, 2), max_length=3, truncate=True),
            dict(flat=ArraySpec(9), lengths=make_int32(1, 5, 2), max_length=3, truncate="left"),
            dict(
                flat=ArraySpec(9, 20),
                lengths=make_int32(1, 5, 2),
                max_length=3,
                truncate=True,
                side="left",
                fill_value=ArraySpec(),
            ),
        ],
        [
            (dict(flat=f32(1)), ShapeError, "flat"),
            (dict(max_length=-1), ShapeError, "max_length"),
            (dict(truncate="start"), ArgumentError, "False, True, 'right', 'left'"),
        ],
        [*make_count_errors("lengths"), (dict(lengths=make_int32(5, 0, 0)), "max_length")],
        lambda n: dict(flat=ArraySpec(n + 5, 2), lengths=COUNTS, max_length=n + 3),
        (dict(flat=ArraySpec(7, 8), lengths=COUNTS, max_length=4), 1, 2),
    ),
    "segment_reduce": OpInfo(
        [
            dict(x=ArraySpec(7, 2), lengths=COUNTS, fill_value=ArraySpec()),
            dict(x=ArraySpec(70, 2), lengths=make_int32(40, 0, 21), reduce="mean"),
            *(
                dict(x=ArraySpec(n), lengths=u8([n - 4, 0, 3]), reduce=reduce, fill_value=9)
                for reduce in ("max", "min", "logsumexp")
                for n in (7, 90)
            ),
            dict(x=ArraySpec(0, 2), lengths=make_int32(0, 0)),
            dict(x=ArraySpec(3), lengths=make_int32()),
            dict(x=ArraySpec(2, 7), lengths=COUNTS, reduce="prod", axis=-1),
            dict(x=ArraySpec(7, 2), lengths=COUNTS, reduce="std", ddof=1, fill_value=0),
            dict(x=ArraySpec(70, 4), segment_ids=np.tile(IDS, 10), num_segments=4, fill_value=ArraySpec()),
            dict(x=ArraySpec(2, 7), segment_ids=u8(IDS), num_segments=4, reduce="var", axis=1, fill_value=0),
            dict(x=ArraySpec(7, 2), segment_ids=IDS, num_segments=4, reduce="prod"),
            dict(x=ArraySpec(7, 4), segment_ids=IDS, num_segments=4, reduce="argmin"),
            dict(x=ArraySpec(0), segment_ids=make_int32(), num_segments=2, reduce="mean"),
        ],
        [
            (dict(reduce="median"), ArgumentError, "reduce"),
            (dict(ddof=1), ArgumentError, "ddof"),
            (dict(axis=2), ShapeError, "axis"),
            (dict(lengths=None), ArgumentError, "neither"),
            (dict(segment_ids=IDS), ArgumentError, "both"),
            (dict(num_segments=3), ArgumentError, "num_segments requires segment_ids"),
            (dict(lengths=None, segment_ids=IDS[1:]), ShapeError, "segment_ids has 6 entries"),
            (dict(x=np.zeros(7, np.complex64), reduce="min"), DTypeError, "x"),
            (dict(x=f32(1)), ShapeError, "x"),
        ],
        [*make_count_errors("lengths"), SEGMENT_ID_ERRORS[0], (dict(lengths=IDS), "as segment_ids=")],
        lambda n: dict(x=ArraySpec(8 * n, 2), lengths=ArraySpec(n), reduce="mean"),
        (dict(x=ArraySpec(70, 8), lengths=make_int32(40, 0, 21)), 1, 1),
        is_data_movement=False,
    ),
    "segment_softmax": OpInfo(
        [
            dict(x=ArraySpec(7, 2), lengths=make_int32(1, 3, 2)),
            dict(x=ArraySpec(70), lengths=make_int32(40, 0, 21)),
            dict(x=ArraySpec(0), lengths=make_int32(0)),
            dict(x=ArraySpec(2, 7), segment_ids=IDS, num_segments=4, axis=1),
        ],
        [(dict(x=np.zeros(7, np.complex64)), DTypeError, "x")],
        [*make_count_errors("lengths"), SEGMENT_ID_ERRORS[1]],
        lambda n: dict(x=ArraySpec(8 * n), lengths=ArraySpec(n)),
        (dict(x=ArraySpec(7, 8), lengths=COUNTS), 1, 1),
        is_linear=False,
        is_data_movement=False,
    ),
    "segment_cumsum": OpInfo(
        [
            dict(x=ArraySpec(7, 2), lengths=COUNTS),
            dict(x=ArraySpec(70), lengths=make_int32(40, 0, 21), reverse=True),
            dict(x=ArraySpec(0, 2), lengths=make_int32()),
            dict(x=ArraySpec(2, 7), lengths=COUNTS, decay=f32([9, 0.5, 2, 0, -1, 9, 9]), axis=1),
            dict(x=ArraySpec(6, 2), decay=f32(0.5), reverse=True),
        ],
        [
            (dict(lengths=[1.5]), DTypeError, "lengths"),
            (dict(decay=[0.5, 0.5]), ShapeError, "decay has shape (2,)"),
            (dict(decay=1j), DTypeError, "decay"),
        ],
        make_count_errors("lengths"),
        lambda n: dict(x=ArraySpec(8 * n), lengths=ArraySpec(n), reverse=True),
        (dict(x=ArraySpec(7, 8), lengths=COUNTS), 1, 1),
        is_data_movement=False,
    ),
    "group_by": OpInfo(
        [
            dict(segment_ids=IDS, num_segments=4),
            dict(segment_ids=u8(np.arange(300) * 7 % 256), num_segments=256),
            dict(segment_ids=make_int32(), num_segments=2),
            dict(segment_ids=make_int32(0, 0), num_segments=0),
        ],
        [
            (dict(segment_ids=f32(IDS)), DTypeError, "segment_ids"),
            (dict(segment_ids=IDS[None]), ShapeError, "1-D"),
            (dict(num_segments=-1), ShapeError, "num_segments"),
        ],
        ID_ERRORS,
        lambda n: dict(segment_ids=ArraySpec(8 * n), num_segments=n + 6),
    ),
    "run_lengths": OpInfo(
        [
            dict(x=make_int32(4, 4, 1, 4, 9, 9, 9), size=5, fill_value=i32(-1)),
            dict(x=ArraySpec(12), size=12),
            dict(x=np.array([True, True, False]), size=2),
            dict(x=ArraySpec(0), size=1),
        ],
        [(dict(x=IDS[None]), ShapeError, "1-D"), (dict(size=-1), ShapeError, "size")],
        [(dict(x=IDS), "x has 7 runs, more than size=5")],
        lambda n: dict(x=ArraySpec(8 * n), size=8 * n + 1),
    ),
    "full": OpInfo(
        [
            dict(shape=(2, 3), value=ArraySpec()),
            dict(shape=(), value=-2.9, dtype="int8"),
            dict(shape=0, value=ArraySpec()),
        ],
        [
            (dict(shape=(2, -3)), ShapeError, "shape"),
            (dict(shape=2**70), ShapeError, "too large"),
            (dict(dtype="floaty"), DTypeError, "dtype"),
            (dict(value=2**70, dtype="int32"), ArgumentError, "value"),
        ],
        [(dict(value=f32(128), dtype="int8"), "value"), (dict(value=i32(-1), dtype="uint32"), "value")],
        lambda n: dict(shape=(n, 2), value=ArraySpec()),
    ),
    "empty": OpInfo(
        [dict(shape=(2, 3), dtype=DTYPE), dict(shape=()), dict(shape=0)],
        [(dict(shape=-1), ShapeError, "shape")],
        symbolic=lambda n: dict(shape=(n, 2)),
    ),
    "assign_value": OpInfo(
        [
            dict(values=ArraySpec(6), shape=(2, 3)),
            dict(values=[1.5], shape=(), dtype="int8"),
            dict(values=ArraySpec(0), shape=(0, 2)),
        ],
        [(dict(shape=(2, 2)), ShapeError, "values")],
        [(dict(values=make_int32(1, 2, 3, 4, 5, 256), dtype="uint8"), "values")],
        lambda n: dict(values=ArraySpec(2 * n), shape=(n, 2)),
    ),
    "int_array": OpInfo(
        [
            dict(values=make_int32(4, 0, -1), dtype="int32"),
            dict(values=[], dtype="int8"),
            dict(values=i32(3), dtype="int16"),
        ],
        [
            (dict(values=[1.5]), DTypeError, "values"),
            (dict(values=[True]), DTypeError, "values"),
            (dict(values=[[1]]), ShapeError, "values"),
            (dict(values=[2**31]), ArgumentError, "x64"),
        ],
        [(dict(values=make_int32(1, 2, 200), dtype="int8"), "values")],
        lambda n: dict(values=[n, 3, 2 * n], dtype="int32"),
    ),
    "shape_broadcast": OpInfo(
        [dict(x_shape=make_int32(5, 1, 0), y_shape=make_int32(4, 1)), dict(x_shape=make_int32(), y_shape=make_int32())],
        [(dict(x_shape=u8([1])), DTypeError, "x_shape"), (dict(y_shape=3), ShapeError, "y_shape")],
        [(dict(x_shape=make_int32(5, 2, 0)), "x_shape"), (dict(y_shape=make_int32(-1, 1)), "y_shape")],
        lambda n: dict(x_shape=ArraySpec(n + 1), y_shape=make_int32(1)),
    ),
    "eye": OpInfo(
        [
            dict(rows=2, cols=3, dtype=DTYPE),
            dict(rows=3, cols=-1, offset=-1),
            dict(rows=2, offset=10**30),
            dict(rows=0),
        ],
        [(dict(rows=-1), ShapeError, "rows"), (dict(cols=-2), ShapeError, "cols")],
        symbolic=lambda n: dict(rows=n, cols=n + 1, offset=1),
    ),
    **{
        name: OpInfo(
            [
                dict(rows=5, cols=4, offset=1),
                dict(rows=3, offset=-(10**30), dtype="uint8"),
                dict(rows=0, cols=3, offset=2),
            ],
            [
                (dict(rows=-1), ShapeError, "rows"),
                (dict(rows=300, cols=300, dtype="int8"), ArgumentError, "dtype"),
                (dict(rows=10**5, cols=10**5), ShapeError, "x64"),
            ],
            symbolic=lambda n: dict(rows=n, cols=4, offset=-1),
        )
        for name in ("tril_indices", "triu_indices")
    },
    "pack_triangle": OpInfo(
        [
            dict(x=ArraySpec(2, 4, 4)),
            dict(x=ArraySpec(3, 5), offset=1, upper=True),
            dict(x=ArraySpec(3, 3), offset=-5),
            dict(x=ArraySpec(0, 2, 2)),
        ],
        [(dict(x=np.zeros(3, f32)), ShapeError, "x")],
        symbolic=lambda n: dict(x=ArraySpec(2, n, n)),
        sharded=(dict(x=ArraySpec(8, 4, 4), offset=-1), 0, 0),
    ),
    "unpack_triangle": OpInfo(
        [
            dict(flat=ArraySpec(2, 10), rows=4, fill_value=ArraySpec()),
            dict(flat=ArraySpec(9), rows=3, cols=5, offset=1, upper=True),
            dict(flat=ArraySpec(0), rows=2, offset=-2),
        ],
        [(dict(rows=5), ShapeError, "flat")],
        symbolic=lambda n: dict(flat=ArraySpec(n, 6), rows=3, upper=True),
        sharded=(dict(flat=ArraySpec(8, 10), rows=4), 0, 0),
    ),
}


SAMPLER_TRACE_TIME_ERRORS = [(dict(shape=(-1,)), ShapeError, "shape"), (dict(dtype="int8"), DTypeError, "dtype")]


SAMPLERS = {
    "uniform": OpInfo(
        [
            dict(key=KEY, shape=(3, 5), low=f32(-1), high=f32(3)),
            dict(key=KEY, shape=(2, 3), low=f32([0, 1, 2]), high=9, dtype="bfloat16"),
            dict(key=KEY, shape=()),
            dict(key=KEY, shape=0),
        ],
        [
            *SAMPLER_TRACE_TIME_ERRORS,
            (dict(low=np.zeros(4, f32)), ShapeError, "low"),
            (dict(low=1e8 + 1, high=1e8 + 3), ArgumentError, "no value"),
            (dict(shape=0, low=1, high=(20,)), ArgumentError, "shape first"),
        ],
        [
            (dict(low=f32(4)), "low"),
            (dict(high=f32(1e6), dtype="float16"), "high"),
            (dict(low=f32(1001), high=f32(1004), dtype="bfloat16"), "low"),
            *make_nonfinite_errors("high"),
        ],
        lambda n: dict(key=KEY, shape=(n, 3)),
        is_data_movement=False,
    ),
    "gaussian": OpInfo(
        [
            dict(key=KEY, shape=(3, 5), mean=f32(-1), std=f32(3)),
            dict(key=KEY, shape=(2, 3), std=f32([0, 1, 2]), dtype="complex64"),
            dict(key=KEY, shape=()),
            dict(key=KEY, shape=0),
        ],
        [
            *SAMPLER_TRACE_TIME_ERRORS,
            (dict(std=1j, dtype="complex64"), ArgumentError, "std"),
            (dict(shape=0, mean=1, std=(20,)), ArgumentError, "shape first"),
        ],
        [(dict(std=f32(-1)), "std"), *make_nonfinite_errors("mean")],
        lambda n: dict(key=KEY, shape=(n, 3)),
        is_data_movement=False,
    ),
    "truncated_gaussian": OpInfo(
        [
            dict(key=KEY, shape=(3, 5), mean=f32(1), std=f32(2), low=f32(0), high=f32(4)),
            dict(key=KEY, shape=(2, 3), low=f32([0, 6, 40]), high=inf),
            dict(key=KEY, shape=()),
            dict(key=KEY, shape=0),
        ],
        SAMPLER_TRACE_TIME_ERRORS,
        [
            (dict(std=f32(-1)), "std"),
            (dict(low=f32(5)), "low"),
            (dict(low=f32(1001), high=f32(1003), dtype="bfloat16"), "low"),
            (dict(mean=f32(1001), std=f32(0.1), low=None, high=None, dtype="bfloat16"), "low"),
            (dict(low=f32(6), high=None), "low"),
            (dict(low=f32(inf), high=f32(inf)), "low"),
            (dict(high=f32(nan)), "high"),
        ],
        lambda n: dict(key=KEY, shape=(n, 3)),
        is_data_movement=False,
    ),
    "randint": OpInfo(
        [
            dict(key=KEY, shape=(3, 5), low=i32(-4), high=i32(1000)),
            dict(key=KEY, shape=(2, 3), low=u8([0, 9, 255]), high=i32(256), dtype="uint8"),
            dict(key=KEY, shape=(), low=0, high=2, dtype=bool),
            dict(key=KEY, shape=0, low=0, high=2),
            dict(key=KEY, shape=9, low=i32(-250), high=i32(257), dtype="bfloat16"),
        ],
        [
            (dict(dtype="complex64"), DTypeError, "dtype"),
            (dict(high=2.0), DTypeError, "high"),
            (dict(high=2**70), ArgumentError, "high"),
            (dict(shape=3, low=10, high=(20,)), ArgumentError, "(key, (20,), 3, 10)"),
            (dict(shape=2, low=10, high=[20, 30]), ArgumentError, "shape first"),
        ],
        [
            (dict(high=i32(-4)), "low"),
            (dict(high=i32(-(2**31))), "high"),
            (dict(high=i32(129), dtype="int8"), "high"),
            (dict(dtype="uint32"), "low"),
            (dict(high=i32(258), dtype="bfloat16"), "high"),
        ],
        lambda n: dict(key=KEY, shape=(n, 3), low=0, high=1000),
    ),
    "randperm": OpInfo(
        [
            dict(key=KEY, n=20),
            dict(key=KEY, n=10**9, k=5),
            dict(key=KEY, n=20, k=9),
            dict(key=KEY, n=256, dtype="uint8"),
            dict(key=KEY, n=0),
            dict(key=KEY, n=30, dtype="float32"),
        ],
        [
            (dict(k=21), ShapeError, "k"),
            (dict(n=-1), ShapeError, "n"),
            (dict(n=257, dtype="uint8"), ArgumentError, "dtype"),
            (dict(n=2050, dtype="float16"), ArgumentError, "dtype"),
            (dict(n=2**40, k=2), ArgumentError, "x64"),
        ],
        symbolic=lambda n: dict(key=KEY, n=n + 2, k=n),
    ),
}

TABLE = OPS | SAMPLERS


# These need a bound axis name, so they have their own tests in `tests/ops`.
COLLECTIVES = ("recv", "shift", "halo")


DTYPES = [
    jnp.dtype(name)
    for name in [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ]
]

MOVE_ONLY_DTYPES = [jnp.dtype(name) for name in ("uint16", "uint64", "float8_e4m3fn", "float8_e5m2")]
