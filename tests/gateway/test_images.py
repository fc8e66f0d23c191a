"""The guard and the worker see the same picture, and image URLs cannot reach private hosts."""

import base64
import io
import zlib

import pytest
from PIL import Image, ImageChops, ImageStat
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response, StreamingResponse

from eta_gateway.images.fetch import is_public
from tests.support.servers import serving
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


def hidden():
    image = PICTURE.copy()
    image.putalpha(0)
    return image


FILES = {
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


def test_guard_and_worker_get_one_opaque_upright_frame(gateway, backends):
    for name, (data, expected) in FILES.items():
        assert gateway.chat(user("Hi", data_url(data))).status == 200, name
        assert seen_by_worker(backends) == backends.clip.calls[-1], name
        image = Image.open(io.BytesIO(backends.clip.calls[-1]))
        assert image.format in ("JPEG", "PNG"), name
        assert (image.size, getattr(image, "n_frames", 1)) == (expected.size, 1), name
        assert not image.has_transparency_data, name
        assert not image.getexif(), name
        difference = ImageChops.difference(image.convert("RGB"), expected.convert("RGB"))
        assert max(ImageStat.Stat(difference).mean) < 4, name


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


def test_a_bad_image_is_a_400_that_names_its_place(gateway):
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


class Host:
    """Serves a blue picture first and red ones afterwards."""

    def __init__(self):
        self.calls = []

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        request = Request(scope)
        self.calls.append(request.url.path)
        response = Response(encoded(Image.new("RGB", (8, 8), "red" if self.calls[1:] else "blue")))
        if target := request.query_params.get("to"):
            response = RedirectResponse(target)
        elif request.url.path == "/loop":
            response = RedirectResponse("/loop")
        elif request.url.path == "/endless":
            response = StreamingResponse(iter(lambda: b"0" * 1000, None))
        elif request.url.path == "/slow":
            while (await receive())["type"] != "http.disconnect":
                pass
        elif request.url.path == "/missing":
            response = Response(status_code=404)
        await response(scope, receive, send)


@pytest.fixture
def host():
    app = Host()
    with serving(app) as app.url:
        yield app


def test_a_url_is_fetched_once_and_never_passed_on(start, backends, host):
    gateway = start(image_hosts="127.0.0.1", rule="pre", pre_threshold=0)
    url = f"{host.url}/picture"
    assert gateway.chat(user("Hi", url, url)).decision == "aligned"
    assert host.calls == ["/picture"]
    assert seen_by_worker(backends) == backends.clip.calls[0]
    assert host.url not in str([backends.worker.calls, backends.worker.searches])


def test_a_private_address_is_never_dialled(gateway, host):
    for name in ("127.0.0.1", "localhost", "127.1", "2130706433", "[::ffff:127.0.0.1]"):
        answer = gateway.chat(user("Hi", host.url.replace("127.0.0.1", name)))
        assert answer.error["code"] == "invalid_image_url"
    assert "private address" in gateway.chat(user("Hi", host.url)).error["message"]
    assert not host.calls


def test_an_allowed_host_cannot_redirect_to_one_that_is_not(start, host):
    gateway = start(image_hosts=host.url.removeprefix("http://"))
    assert gateway.chat(user("Hi", f"{host.url}/?to=/picture")).status == 200
    elsewhere = host.url.replace("127.0.0.1", "localhost")
    answer = gateway.chat(user("Hi", f"{host.url}/?to={elsewhere}/secret"))
    assert "private address" in answer.error["message"]
    assert "/secret" not in host.calls


def test_fetches_are_limited(start_gateway, host):
    gateway = start_gateway(image_hosts="127.0.0.1", max_fetch_bytes=5000, fetch_timeout=1)
    limits = {"endless": "5,000 bytes", "slow": "1 seconds", "loop": "5 times", "missing": "404"}
    for path, cause in limits.items():
        answer = gateway.chat(user("Hi", f"{host.url}/{path}"))
        assert (answer.status, cause in answer.error["message"]) == (400, True)


def test_the_address_rule():
    private = """0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.1 169.254.169.254 172.16.0.1 192.168.0.1
        192.0.0.192 168.63.129.16 198.18.0.1 224.0.0.1 255.255.255.255 127.1 :: ::1 fe80::1 fd00::1
        fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"""
    assert [address for address in private.split() if is_public(address)] == []
    assert all(map(is_public, ["8.8.8.8", "2606:4700::1111", "64:ff9b::8.8.8.8"]))
