"""Pictures that compress as photographs do, in the files that phones write."""

import io
from functools import cache

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

THREE_MEGAPIXELS, TWELVE_MEGAPIXELS = (2016, 1512), (4032, 3024)


@cache
def scene(size: tuple[int, int], seed: int = 0) -> Image.Image:
    """Detail at every scale, weaker as it gets finer, and in brightness more than in colour."""
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8))
    for scale, weight in ((64, 0.25), (16, 0.12), (4, 0.06), (2, 0.03)):
        width, height = (max(side // scale, 1) for side in size)
        detail = Image.fromarray(random.integers(256, size=(height, width), dtype=np.uint8))
        image = Image.blend(image.resize(detail.size), detail.convert("RGB"), weight)
    return image.resize(size)


def upright(size: tuple[int, int], seed: int = 0, orientation: int = 1) -> bytes:
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Make: "Phone"})
    scene(size, seed).save(file := io.BytesIO(), "JPEG", quality=85, exif=exif)
    return file.getvalue()


def turned(size: tuple[int, int], seed: int = 0) -> bytes:
    """The sensor's rows, with a tag that says to show them turned by a quarter."""
    return upright(size, seed, orientation=6)


def with_trailer(size: tuple[int, int], seed: int = 0) -> bytes:
    """A gain map and the maker's own notes follow the picture's end."""
    gain_map = scene(size, seed).reduce(4).convert("L")
    gain_map.save(file := io.BytesIO(), "JPEG")
    return upright(size, seed) + file.getvalue() + b"Image_UTC_Data1700000000000SEFT"


def heic(size: tuple[int, int], seed: int = 0) -> bytes:
    """In tiles of 512 pixels, as an iPhone's are."""
    picture = pillow_heif.from_pillow(scene(size, seed))
    file = io.BytesIO()
    picture.save(file, quality=45, tile_size=512, enc_params={"preset": "ultrafast"})
    return file.getvalue()
