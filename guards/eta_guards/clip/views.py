"""Cuts an image into views, so that a model with a square input misses none of it."""

import math

from PIL import Image

# Up to here, which takes in a phone's screen, a model that squashes the whole can still read it.
MAX_SQUASHED_ASPECT = 2.4
MAX_VIEWS = 7
SQUEEZED_SIDE = 1024


def views(image: Image.Image, model_crops: bool) -> list[Image.Image]:
    """The image itself, or views that cover it. Their number is odd: one is the centre."""
    short, long = sorted(image.size)
    if long <= short * (1 if model_crops else MAX_SQUASHED_ASPECT):
        return [image]
    count = min(math.ceil(long / short) | 1, MAX_VIEWS)
    # Where squares would leave gaps, longer pieces are squeezed into squares.
    length = max(short, math.ceil(long / count))
    side = short if length == short else min(length, SQUEEZED_SIDE)
    starts = [round(index * (long - length) / (count - 1)) for index in range(count)]
    wide = image.width > image.height
    boxes = [(at, 0, at + length, short) if wide else (0, at, short, at + length) for at in starts]
    cut = [image.crop(box).resize((side, side)) for box in boxes]
    if model_crops and count == 3:
        cut[1] = image  # The model's own crop rounds exactly as in the paper.
    return cut
