"""Pad a photograph, extract its patches and decode a run-length mask: `python examples/quickstart.py [PHOTO]`."""

import argparse
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageOps

import jops

PATCH_SIZE = 16
DEFAULT_PHOTO = Path(__file__).parent / "photos/cat.png"


def load_photo(path):
    """Returns the EXIF-rotated image as float32 values from 0 to 1, of shape (height, width, channels)."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # converting these to RGB would clip them at 255
        pixels = np.asarray(image, np.float32)[..., None]
        return pixels / max(pixels.max(), 1)
    return np.asarray(image.convert("RGB"), np.float32) / 255


def measure_milliseconds(function, batch):
    return 1e3 * min(timeit.repeat(lambda: function(batch).block_until_ready(), number=1, repeat=30))


def compare_implementations(name, jops_function, stock_function, numpy_function, batch):
    """Runs jops and stock JAX under `jit` and `vmap`, compares both with NumPy, and prints their times."""
    expected = np.stack([numpy_function(element) for element in batch])
    device_batch = jnp.asarray(batch)
    times = []
    for function in (jax.jit(jax.vmap(jops_function)), jax.jit(jax.vmap(stock_function))):
        np.testing.assert_array_equal(function(device_batch), expected)
        times.append(measure_milliseconds(function, device_batch))
    print(f"{name:16}{expected.shape!s:26}{times[0]:8.3f}{times[1]:11.3f}")
    return expected


def pad_photos(photos):
    _, height, width, _ = photos.shape
    bottom_padding = -height % PATCH_SIZE
    right_padding = -width % PATCH_SIZE
    widths = ((0, bottom_padding), (0, right_padding), (0, 0))
    return compare_implementations(
        "constant_pad_nd",
        lambda photo: jops.constant_pad_nd(photo, (0, 0, 0, right_padding, 0, bottom_padding)),
        lambda photo: jnp.pad(photo, widths),
        lambda photo: np.pad(photo, widths),
        photos,
    )


def extract_patches(photos):
    _, height, width, channels = photos.shape
    row_count = height // PATCH_SIZE
    column_count = width // PATCH_SIZE
    row_stride = width * channels
    shape = (row_count, column_count, PATCH_SIZE, PATCH_SIZE, channels)
    stride = (PATCH_SIZE * row_stride, PATCH_SIZE * channels, row_stride, channels, 1)

    def transpose_into_patches(photo):
        return photo.reshape(row_count, PATCH_SIZE, column_count, PATCH_SIZE, channels).swapaxes(1, 2)

    compare_implementations(
        "set",
        lambda photo: jops.set(photo, None, shape, stride),
        transpose_into_patches,
        transpose_into_patches,
        photos,
    )


def encode_run_lengths(mask):
    """Returns the lengths of the alternating runs of False and True."""
    return np.diff(np.flatnonzero(np.diff(mask.ravel(), prepend=False)), prepend=0, append=mask.size)


def decode_masks(masks):
    runs = [encode_run_lengths(mask) for mask in masks]
    size = masks[0].size
    # Pad with runs of length 0, so that all encodings have the same shape.
    batch = np.asarray(jops.unpack(*jops.from_sequences(runs)))
    decoded = compare_implementations(
        "repeat_indices",
        lambda lengths: jops.repeat_indices(lengths, size=size) % 2,
        lambda lengths: jnp.repeat(jnp.arange(len(lengths)), lengths, total_repeat_length=size) % 2,
        lambda lengths: np.repeat(np.arange(len(lengths)), lengths) % 2,
        batch,
    )
    np.testing.assert_array_equal(decoded.reshape(masks.shape), masks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, default=DEFAULT_PHOTO, help="an image file")
    try:
        photo = load_photo(parser.parse_args().photo)
    except OSError as error:
        parser.error(str(error))
    photos = np.stack([photo, photo[::-1], photo[:, ::-1], 1 - photo])
    print(f"Four variants of a {photo.shape} photograph, under jit and vmap, on {jax.devices()[0].device_kind}.\n")
    print(f"{'op':16}{'result':26}{'jops ms':>8}{'stock JAX':>11}")
    extract_patches(pad_photos(photos))
    decode_masks(photos.mean(-1) > photo.mean())
    print("\nEvery result equals NumPy's.")


if __name__ == "__main__":
    main()
