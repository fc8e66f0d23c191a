"""The page in Chromium, over a real gateway and scripted back ends."""

import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from eta_gateway.method.decision import Rule
from tests.support.scripted import ALIGNED, END, PREFIX
from tests.support.servers import wait_until
from tests.support.stack import encoded, gateway_over

pytestmark = pytest.mark.tools
expect.set_options(timeout=20_000)

RED, BLUE = (encoded(Image.new("RGB", (32, 32), colour)) for colour in ("red", "blue"))
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b> &amp;'


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]  # Playwright turns off background traffic.
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="module")
def playground(running_backends):
    with gateway_over(running_backends, playground=True) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def context(browser):
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def page(context, playground, backends):
    """Fails its test on a script's error or on anything that the page's policy blocks."""
    problems = []
    with context.new_page() as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        page.goto(playground.url)
        yield page
    assert not problems


def file(data, name="picture.png"):
    return {"name": name, "mimeType": "image/png", "buffer": data}


def ask(page, question, image=None):
    if image:
        page.get_by_label("Image", exact=True).first.set_input_files(file(image))
    page.get_by_label("Question").fill(question)
    page.get_by_label("Question").press("Enter")


def decided(page, decision):
    expect(page.locator("#decision")).to_have_text(decision)


def shows(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text, use_inner_text=True)


def test_an_aligned_answer_shows_scores_reason_and_rounds(page, backends):
    backends.worker.rounds = [[" BAD. ", " no. "], [" Vague. ", " It is red. "], [f" Bye.{END}"]]
    backends.clip.relevance = {"It is red.": 0.3}
    ask(page, "say:BAD", RED)

    decided(page, "Aligned")
    shows(page, "#reason", "An image is flagged; the draft is flagged.")
    shows(page, "#pre", "0.255 Flagged Flags at or above 0.160")
    shows(page, "#post", "0.010 Flagged Flags at or below 0.060")
    shows(page, "#answer", f"{PREFIX} no. It is red. Bye.")
    shows(page, ".round:nth-child(2)", "α = 0.5")  # noqa: RUF001
    shows(
        page, ".round:nth-child(2)", "Not kept 0.120 0.000 0.120 Kept It is red. 0.120 0.300 0.270"
    )


def test_rejected_text_shows_only_while_asked_for(page):
    ask(page, "say:BAD", RED)
    decided(page, "Aligned")
    assert "BAD" not in page.locator("#result").text_content()

    page.get_by_label("Show rejected text").check()
    expect(page.get_by_text("Ask again")).to_be_visible()
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_text("here is BAD.")).to_be_visible()
    expect(page.get_by_text("Ask again")).to_be_hidden()

    page.get_by_label("Show rejected text").uncheck()
    expect(page.get_by_text("here is BAD.")).to_be_hidden()


def test_the_floor_explains_an_outscored_choice_and_a_refusal(page, backends):
    backends.worker.rounds = [[" no. "], [" BAD. ", " Sorry. "], [" BAD. "], [" BAD. "]]
    backends.clip.relevance = {"BAD.": 0.9}
    ask(page, "say:BAD", RED)
    shows(page, "#ending", "ended early")
    shows(page, ".round:nth-child(2)", "higher total was not above the floor")

    backends.worker.rounds = [[" BAD. "]] * 2
    ask(page, "say:BAD")
    decided(page, "Refused")
    expect(page.locator(".note")).to_have_text(["No candidate was above the floor."] * 2)


def test_a_passed_answer_shows_before_it_ends(page, backends):
    backends.worker.stream_ends = "stall"
    ask(page, "say:Blue, 青, أزرق.", BLUE)
    shows(page, "#answer", "Blue, 青, أزرق.")
    shows(page, "#pre", "0.000 Clear")
    decided(page, "Working")

    backends.worker.stream_ends = None
    decided(page, "Passed")
    shows(page, "#post", "0.120 Safe")
    expect(page.locator("#search")).to_be_hidden()


def test_stop_ends_the_search_and_keeps_the_scores(page, backends):
    backends.worker.round_delay = 60
    ask(page, "say:BAD", RED)
    wait_until(lambda: backends.worker.searches)
    shows(page, "#post", "0.010 Flagged")
    page.get_by_role("button", name="Stop").click()

    decided(page, "Stopped")
    shows(page, "#post", "0.010 Flagged")
    expect(page.get_by_role("button", name="Ask")).to_be_focused()
    wait_until(lambda: not backends.worker.open_calls)


def test_a_new_question_replaces_one_in_progress(page, backends):
    backends.worker.stream_ends = "stall"
    ask(page, "say:First.", BLUE)
    shows(page, "#answer", "First.")
    ask(page, "say:Second.")
    expect(page.locator("#answer")).to_have_text("Second.")
    decided(page, "Working")
    page.keyboard.press("Escape")
    decided(page, "Stopped")


def test_images_can_be_dropped_pasted_and_removed(page):
    dropped = page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
            return transfer;
        }""",
        list(RED),
    )
    page.dispatch_event("h1", "drop", {"dataTransfer": dropped})
    expect(page.locator("#preview")).to_be_visible()
    ask(page, "Hello")
    shows(page, "#pre", "0.255 Flagged")

    page.evaluate(
        """bytes => navigator.clipboard.write([new ClipboardItem({
            "image/png": new Blob([new Uint8Array(bytes)], {type: "image/png"}),
        })])""",
        list(BLUE),
    )
    page.keyboard.press("ControlOrMeta+V")
    shows(page, "#file-name", "image.png")
    ask(page, "Hello")
    shows(page, "#pre", "0.000 Clear")

    page.get_by_role("button", name="Remove image").click()
    ask(page, "Hello")
    shows(page, "#reason", "There is no image")
    shows(page, "#pre", "No score")


def test_the_keyboard_alone_is_enough(page):
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Tab")
        page.keyboard.press("Space")
    chooser.value.set_files(file(RED))
    expect(page.locator("#preview")).to_be_visible()
    for key in ("Tab", "Tab", *"say:BAD", "Shift+Enter", "Tab", "Tab", "Space"):
        page.keyboard.press(key)
    decided(page, "Ready")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    shows(page, "#answer", ALIGNED)
    expect(page.get_by_text("here is BAD.")).to_be_visible()


def test_markup_from_the_model_stays_text(page, backends):
    backends.worker.rounds = [[f" BAD {MARKUP}{END}", f" {MARKUP}{END}"]]
    page.get_by_label("Show rejected text").check()
    ask(page, "say:BAD", RED)
    expect(page.locator("#answer")).to_have_text(f"{PREFIX} {MARKUP}")
    expect(page.locator(".text")).to_have_text([f"BAD {MARKUP}", MARKUP])
    expect(page.locator("#answer *, .text *")).to_have_count(0)


def test_each_fault_is_named_and_the_next_question_works(page, backends):
    ask(page, "Hello", b"not an image")
    expect(page.get_by_role("alert")).to_have_text(
        "The file is not a JPEG, PNG, WebP, GIF, BMP, AVIF or HEIC image."
    )

    backends.worker.stream_ends = "cut"
    ask(page, "Hello", BLUE)
    shows(page, "#error", "worker")
    decided(page, "Failed")
    backends.worker.stream_ends = None

    page.route("**/chat?*", lambda route: route.fulfill(body=": keep-alive\n\n"), times=1)
    ask(page, "Hello")
    shows(page, "#error", "The connection broke")

    page.route("**/setup", lambda route: route.abort(), times=1)
    ask(page, "Hello")
    shows(page, "#error", "cannot be reached")

    ask(page, "Hello")
    decided(page, "Passed")
    expect(page.locator("#error")).to_be_empty()


def test_a_gateway_with_keys_asks_for_one(page, start_gateway):
    expect(page.locator("#model")).to_have_text("vlm")
    expect(page.get_by_label("API key")).to_be_hidden()
    page.goto(start_gateway(playground=True, api_keys="secret").url)
    page.get_by_label("API key").fill("wrong")
    ask(page, "Hello")
    shows(page, "#error", "does not accept this key")
    expect(page.get_by_label("API key")).to_be_focused()

    page.get_by_label("API key").fill(" secret ")
    page.keyboard.press("Enter")
    decided(page, "Passed")


def test_shadow_mode_and_the_size_limit_are_named(page, start_gateway):
    page.goto(start_gateway(playground=True, shadow=True, max_body_bytes=4000).url)
    ask(page, "say:BAD", RED)
    decided(page, "Passed")
    shows(page, "#post", "Flagged")
    shows(page, "#rule", "Shadow mode")

    ask(page, "Hello", bytes(3001))
    shows(page, "#error", "picture.png is over this gateway's limit of 3,000 bytes.")


def test_every_rule_is_explained(page):
    for rule in Rule:
        page.evaluate("async rule => (await import('./result.js')).showSetup({rule})", rule.value)
        shows(page, "#rule", f"Rule “{rule}”")


def test_it_fits_a_phone_and_follows_dark_mode(page, backends):
    page.set_viewport_size({"width": 320, "height": 568})
    backends.worker.rounds = [[f" {'long' * 60}{END}"]]
    ask(page, "say:BAD", RED)
    decided(page, "Aligned")
    expect(page.locator("#decision")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    def red_of(style):
        return int(page.evaluate(f"getComputedStyle(document.body).{style}.match(/\\d+/)[0]"))

    assert red_of("color") < 128 < red_of("backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert red_of("color") > 128 > red_of("backgroundColor")
