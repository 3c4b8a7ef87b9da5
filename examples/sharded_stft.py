"""The STFT of a signal that is sharded in time, compared with SciPy's STFT of the whole signal."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from scipy import signal

import jops

DEVICE_COUNT = 4
FRAME_SIZE = 400
FRAME_STEP = 160
SAMPLE_COUNT = 64_000
WINDOW = np.float32(signal.get_window("hann", FRAME_SIZE))


@jax.jit
@jax.shard_map(in_specs=P("time"), out_specs=P("time"))
def compute_stft(shard):
    """The last frames of a shard overlap the next shard, so `halo` fetches the overlapping samples."""
    frames = jops.unfold(jops.halo(shard, 0, FRAME_SIZE - FRAME_STEP, 0, "time"), 0, FRAME_SIZE, FRAME_STEP)
    return jnp.fft.rfft(frames * WINDOW)


def main():
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    devices = jax.devices() if jax.device_count() >= DEVICE_COUNT else jax.devices("cpu")
    chirp = np.float32(signal.chirp(np.linspace(0, 4, SAMPLE_COUNT), 100, 4, 6000))

    with jax.set_mesh(jax.make_mesh((DEVICE_COUNT,), ("time",), devices=devices[:DEVICE_COUNT])):
        spectrum = compute_stft(jax.device_put(chirp, P("time")))

    scipy_transform = signal.ShortTimeFFT(WINDOW, FRAME_STEP, fs=16_000, phase_shift=None)
    expected = scipy_transform.stft(chirp, 0, SAMPLE_COUNT // FRAME_STEP, k_offset=FRAME_SIZE // 2).T
    np.testing.assert_allclose(spectrum, expected, atol=1e-3)
    print(f"The {spectrum.shape} spectrum from {DEVICE_COUNT} shards equals the unsharded one.")


if __name__ == "__main__":
    main()
