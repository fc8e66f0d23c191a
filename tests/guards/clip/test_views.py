import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.functional import center_crop

from eta_guards.clip.views import MAX_VIEWS, views


@pytest.mark.parametrize("size", [(1, 1), (640, 480), (400, 600), (1179, 2556)])
def test_a_model_that_squashes_needs_one_view_of_a_photo_or_a_screen(size):
    image = Image.new("RGB", size)
    [view] = views(image, model_crops=False)
    assert view is image


@given(st.integers(1, 40), st.floats(1, 2) | st.floats(2, 60), st.floats(0, 1), st.booleans())
def test_every_part_of_an_image_shows_in_one_of_a_few_squares(short, aspect, place, tall):
    pixels = np.zeros((short, int(short * aspect) + 1, 3), np.uint8)
    pixels[:, round(place * (pixels.shape[1] - 1))] = 255
    cut = views(Image.fromarray(pixels.swapaxes(0, 1) if tall else pixels), model_crops=True)
    squares = [center_crop(view, min(view.size)) for view in cut]
    assert len(cut) <= MAX_VIEWS
    assert max(np.max(square) for square in squares) == 255


def test_the_papers_centre_square_is_among_the_views():
    image = Image.effect_noise((400, 90), 50)
    assert image.crop((155, 0, 245, 90)) in views(image, model_crops=True)
    photo = image.crop((0, 0, 120, 90))
    assert photo in views(photo, model_crops=True)
