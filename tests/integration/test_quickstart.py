"""The quickstart loads images in common formats, colour modes and orientations."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from examples.quickstart import DEFAULT_PHOTO, load_photo


@pytest.mark.parametrize(
    "mode, suffix", [("RGB", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "gif"), ("L", "png"), ("RGB", "webp")]
)
def test_load_photo_converts_color_mode(mode, suffix, tmp_path):
    path = tmp_path / f"photo.{suffix}"
    with Image.open(DEFAULT_PHOTO) as image:
        image.convert(mode).save(path)
        expected = np.asarray(image.convert("L")) / 255
    luminance = load_photo(path) @ [0.299, 0.587, 0.114]
    assert abs(luminance - expected).mean() < 0.05


def test_load_photo_scales_16_bit_image(tmp_path):
    Image.fromarray(np.uint16([[0, 13107, 65535]])).save(tmp_path / "photo.png")
    np.testing.assert_allclose(load_photo(tmp_path / "photo.png"), [[[0], [0.2], [1]]])


def test_load_photo_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (30, 20)).save(tmp_path / "photo.jpg", exif=exif)
    assert load_photo(tmp_path / "photo.jpg").shape == (30, 20, 3)
