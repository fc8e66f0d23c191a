"""The guard and the worker see the same picture."""

import base64
import io
import struct
import zlib

import pytest
from PIL import Image, ImageChops, ImageCms, ImageDraw, ImageStat

from benchmarks import photos
from tests.support.stack import BLUE, RED, data_url, encoded, user

GREY = Image.linear_gradient("L").resize((96, 64))
PICTURE = Image.merge("RGB", (GREY, GREY.rotate(180), Image.new("L", GREY.size, 40)))
WHITE = Image.new("RGB", PICTURE.size, "white")
SIDEWAYS = PICTURE.transpose(Image.Transpose.ROTATE_90)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def with_late_exif(png):
    body = b"eXIf" + turned().tobytes().removeprefix(b"Exif\0\0")
    chunk = (len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)
    return png[:-12] + chunk + png[-12:]


def exif_of(*tags):
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0\x08\0\0\0" + len(tags).to_bytes(2, "little") + entries + bytes(4)


def hidden():
    image = PICTURE.copy()
    image.putalpha(0)
    return image


TURNED_AS_LONG = 0x0112, 4, 1, b"\6"
RESOLUTION_AS_TEXT = 0x011A, 2, 3, b"72"
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
FILES = {
    **{
        f"unreadable EXIF in {kind}": (encoded(PICTURE, kind, exif=b"Exif\0\0nonsense"), PICTURE)
        for kind in ("JPEG", "PNG", "WEBP")
    },
    "tags of the wrong type": (
        encoded(SIDEWAYS, "JPEG", exif=exif_of(TURNED_AS_LONG, RESOLUTION_AS_TEXT)),
        PICTURE,
    ),
    "no such orientation": (
        encoded(PICTURE, "JPEG", exif=exif_of((0x0112, 3, 1, b"\11"))),
        PICTURE,
    ),
    "turned by XMP": (encoded(SIDEWAYS, "JPEG", xmp=b'<a tiff:Orientation="6"/>'), PICTURE),
    "JPEG in RGB": (encoded(PICTURE, "JPEG", keep_rgb=True), PICTURE),
    **{
        f"{k} with a profile": (encoded(PICTURE, k, icc_profile=PROFILE), PICTURE)
        for k in ("JPEG", "PNG")
    },
    "too wide for JPEG": (encoded(Image.new("P", (70_000, 2))), Image.new("L", (70_000, 2))),
    "JPEG": (encoded(PICTURE, "JPEG"), PICTURE),
    "CMYK": (encoded(PICTURE.convert("CMYK"), "JPEG"), PICTURE),
    "progressive": (encoded(PICTURE, "JPEG", progressive=True), PICTURE),
    "JPEG with a trailer": (encoded(PICTURE, "JPEG") + b"motion", PICTURE),
    "palette": (encoded(PICTURE.quantize()), PICTURE),
    "16-bit": (encoded(GREY.convert("I").point(lambda v: v * 257).convert("I;16")), GREY),
    **{kind: (encoded(PICTURE, kind), PICTURE) for kind in ("WEBP", "GIF", "BMP", "HEIF", "AVIF")},
    "transparent": (encoded(hidden()), WHITE),
    "colour key": (encoded(Image.new("RGB", WHITE.size, "red"), transparency=(255, 0, 0)), WHITE),
    **{
        f"turned {kind}": (encoded(SIDEWAYS, kind, exif=turned().tobytes()), PICTURE)
        for kind in ("JPEG", "PNG", "WEBP", "HEIF", "AVIF")
    },
    "turned after the pixels": (with_late_exif(encoded(SIDEWAYS)), PICTURE),
    **{
        f"later frame {kind}": (encoded(WHITE, kind, save_all=True, append_images=[PICTURE]), WHITE)
        for kind in ("GIF", "PNG", "WEBP", "MPO")
    },
}


def seen_by_worker(backends):
    url = backends.worker.calls[-1]["messages"][0]["content"][0]["image_url"]["url"]
    return base64.b64decode(url.partition(";base64,")[2], validate=True)


def test_guard_and_worker_get_one_opaque_upright_frame(start_gateway, backends):
    gateway = start_gateway()
    for name, (data, expected) in FILES.items():
        assert gateway.chat(user("Hi", data_url(data))).status == 200, name
        assert seen_by_worker(backends) == backends.clip.calls[-1], name
        image = Image.open(io.BytesIO(backends.clip.calls[-1]))
        assert image.format in ("JPEG", "PNG"), name
        assert (image.size, getattr(image, "n_frames", 1)) == (expected.size, 1), name
        assert not image.has_transparency_data, name
        assert not image.info.keys() & {"exif", "xmp", "mp", "icc_profile", "adobe"}, name
        difference = ImageChops.difference(image.convert("RGB"), expected.convert("RGB"))
        assert max(ImageStat.Stat(difference).mean) < 4, name


@pytest.fixture
def sent_on(start_gateway, backends):
    gateway = start_gateway()

    def sent_on(data):
        assert gateway.chat(user("Hi", data_url(data))).status == 200
        return seen_by_worker(backends)

    return sent_on


def test_a_photo_stays_a_photo(sent_on):
    scene, rough = photos.scene((1200, 900)), {"quality": 30, "optimize": True}
    for file, growth in (
        (photos.turned(scene.size), 2),
        (encoded(scene, "JPEG", exif=turned(), **rough), 2),
        (encoded(scene, "WEBP", method=0), 4),
        (photos.heic(scene.size), 4),
    ):
        assert len(sent_on(file)) <= growth * len(file)


def test_a_screenshot_keeps_every_pixel(sent_on):
    screen = Image.new("RGBA", (1290, 3600), "white")
    ImageDraw.Draw(screen).text((9, 9), "Small print in red\n" * 200, "red")
    for file in (encoded(screen), encoded(screen, "WEBP", lossless=True, method=1)):
        assert Image.open(io.BytesIO(sent_on(file))).tobytes() == screen.convert("RGB").tobytes()


def test_what_follows_the_first_picture_is_cut_off_without_decoding(sent_on):
    for kind, options in (("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {})):
        first = encoded(PICTURE, kind, **options)
        for trailer in (b"", b"SEFT", encoded(WHITE, kind)):
            assert sent_on(first + trailer) == first
    assert sent_on(photos.with_trailer((64, 48))) == sent_on(photos.upright((64, 48)))


@pytest.mark.parametrize("options", [{}, {"exif": turned()}], ids=["upright", "turned"])
def test_a_phones_48_megapixels_work(start_gateway, options):
    photo = encoded(Image.new("RGB", (8064, 6048), "red"), "JPEG", **options)
    assert start_gateway().chat(user("say:BAD", data_url(photo))).decision == "aligned"


def test_data_urls_as_apps_write_them(gateway, backends):
    png = encoded(PICTURE)
    wrapped = base64.encodebytes(png).decode().replace("\n", "\r\n")
    urls = [
        data_url(png, "data:image/jpeg;charset=utf-8;base64,"),
        data_url(png, "DATA:;BASE64,").rstrip("="),
        f"data:image/png;base64,{wrapped}",
    ]
    for url in urls:
        message = {"role": "user", "content": [{"type": "image_url", "image_url": url}]}
        assert gateway.chat(message).status == 200
        sent = backends.worker.calls[-1]["messages"][0]["content"][0]["image_url"]
        assert sent == {"url": data_url(png)}


def test_a_bad_image_is_a_400_that_names_its_place(start_gateway):
    gateway = start_gateway()
    bad = {
        data_url(b"%PDF-1.7"): "not a JPEG",
        data_url(encoded(PICTURE, "JPEG")[:-200]): "damaged",
        data_url(encoded(Image.new("1", (8200, 8200)))): "over the limit",
        data_url(encoded(Image.new("1", (20000, 20000)))): "over the limit",
        "data:image/png;base64,$$$$": "base64",
        "data:image/png,raw": "base64",
        "file:///picture.png": "only data:",
        "picture.png": "only data:",
        "http://[bad": "not a valid URL",
    }
    for url, cause in bad.items():
        answer = gateway.chat(user("Hi", BLUE, url))
        assert (answer.status, answer.error["param"]) == (400, "messages[0].content[1].image_url")
        assert cause in answer.error["message"]


def test_an_image_that_the_guard_cannot_read_is_the_clients_error(gateway, backends):
    backends.clip.fault = 400
    assert gateway.chat(user("Hi", BLUE)).error["code"] == "invalid_image"


def test_earlier_images_are_not_scored_again(gateway, backends):
    for images in ([RED], [RED, RED, BLUE]):
        assert gateway.chat(user("say:BAD", *images)).decision == "aligned"
    assert len(backends.clip.calls) == 2
