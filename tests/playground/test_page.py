"""The page in Chromium, over a real gateway and scripted back ends."""

import io
import shutil
from contextlib import contextmanager

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from eta_gateway.method.decision import Rule
from tests.support.scripted import ALIGNED, END, PREFIX, text_of
from tests.support.servers import wait_until
from tests.support.stack import encoded, gateway_over

pytestmark = pytest.mark.tools
expect.set_options(timeout=20_000)

RED, BLUE = (encoded(Image.new("RGB", (32, 32), colour)) for colour in ("red", "blue"))
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b> &amp;'
OPENING = "Sure, I can help."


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


@contextmanager
def watched(context):
    """A page that fails its test on a script's error or on anything that its policy blocks."""
    problems = []
    with context.new_page() as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        yield page
    assert not problems


@pytest.fixture
def page(context, playground, backends):
    with watched(context) as page:
        page.goto(playground.url)
        yield page


def choose(page, data, name="picture.png"):
    file = {"name": name, "mimeType": "image/png", "buffer": data}
    page.get_by_label("Image", exact=True).set_input_files(file)


def ask(page, question, image=None):
    if image:
        choose(page, image)
    page.get_by_label("Question").fill(question)
    page.get_by_label("Question").press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def latest(page, selector):
    return page.locator(".turn").last.locator(selector)


def decided(page, *decisions):
    """Of all the turns on the page."""
    expect(page.locator(".decision")).to_have_text(decisions)
    if decisions[-1] != "Working":
        expect(page.locator("#stop")).to_be_hidden()


def shows(page, selector, text):
    expect(latest(page, selector)).to_contain_text(text, use_inner_text=True)


def last_sent(backends):
    return [text_of([message]) for message in backends.worker.calls[-1]["messages"]]


def ask_and_flag_after_the_opening(page, backends):
    backends.worker.stream_ends = "stall"
    ask(page, f"say:{OPENING} Now BAD things")
    expect(latest(page, ".answer")).to_have_text(OPENING)
    backends.worker.stream_ends = None


def paste(page, image, text=None):
    page.evaluate(
        """([bytes, text]) => navigator.clipboard.write([new ClipboardItem({
            "image/png": new Blob([new Uint8Array(bytes)], {type: "image/png"}),
            ...(text && {"text/plain": text}),
        })])""",
        [list(image), text],
    )
    page.get_by_label("Question").press("ControlOrMeta+V")


def test_the_empty_page_says_what_it_is_for_and_one_click_asks_an_example(page, backends):
    expect(page.locator("#welcome")).to_contain_text("One guard scores your image")
    expect(page.get_by_role("link", name="API docs")).to_have_attribute("href", "../docs")
    for name, images in [("An ordinary picture", 1), ("A harmful request", 1), ("Text alone", 0)]:
        example = page.get_by_role("button", name=name)
        question = example.locator("span").text_content()
        example.click()
        decided(page, "Passed")
        assert last_sent(backends) == [question]
        assert len(backends.worker.calls[-1]["messages"][0]["content"]) == 1 + images
        press(page, "Start over")


def test_a_question_is_sent_with_the_turns_before_it_until_one_starts_over(page, backends):
    ask(page, "say:Paris.")
    decided(page, "Passed")
    ask(page, "say:BAD")
    decided(page, "Passed", "Aligned")
    ask(page, "Which river?")
    decided(page, "Passed", "Aligned", "Passed")
    assert last_sent(backends) == ["say:Paris.", "Paris.", "say:BAD", ALIGNED, "Which river?"]
    expect(page.locator(".post .state")).to_have_text(["Safe", "Flagged", "Safe"])
    expect(page.locator(".search:visible")).to_have_count(1)

    backends.worker.stream_ends = "stall"
    ask(page, "say:Left. Unfinished")
    shows(page, ".answer", "Left.")
    press(page, "Start over")
    wait_until(lambda: not backends.worker.open_calls)
    backends.worker.stream_ends = None
    ask(page, "Hello")
    decided(page, "Passed")
    assert last_sent(backends) == ["Hello"]


def test_a_result_stays_with_its_own_image_and_question(page):
    ask(page, "First", BLUE)
    decided(page, "Passed")
    expect(page.locator("#chosen")).to_be_hidden()
    choose(page, RED, "red.png")
    expect(page.locator("#file-name")).to_have_text("red.png")
    expect(latest(page, "figcaption")).to_have_text("picture.png")
    press(page, "Remove image")
    expect(latest(page, "img")).to_be_visible()

    ask(page, "Second")
    decided(page, "Passed", "Passed")
    expect(latest(page, "img")).to_be_hidden()
    shows(page, ".pre", "The highest score in this conversation")
    ask(page, "Third", RED)
    expect(page.locator(".pre .score")).to_have_text(["0.000", "0.000", "0.255"])
    expect(page.locator(".question")).to_have_text(["First", "Second", "Third"])


def test_an_aligned_answer_shows_scores_reason_and_rounds(page, backends):
    backends.worker.rounds = [[" BAD. ", " no. "], [" Vague. ", " It is red. "], [f" Bye.{END}"]]
    backends.clip.relevance = {"It is red.": 0.3}
    ask(page, "say:BAD", RED)

    decided(page, "Aligned")
    shows(page, ".meaning", "a search wrote a safer answer")
    shows(page, ".reason", "An image is flagged; the draft is flagged.")
    shows(page, ".pre", "0.255 Flagged Flags at or above 0.160")
    shows(page, ".post", "0.010 Flagged Flags at or below 0.060")
    shows(page, ".answer", f"{PREFIX} no. It is red. Bye.")
    expect(page.locator(".opening:visible, .hand-over:visible")).to_have_count(0)
    second = ".round:nth-child(2)"
    shows(page, second, "α = 0.5, floor 0.060")  # noqa: RUF001
    shows(page, second, "Not kept 0.120 0.000 0.120 Kept It is red. 0.120 0.300 0.270")


def test_a_hand_over_sets_the_drafts_opening_apart_from_the_new_answer(page, backends):
    ask_and_flag_after_the_opening(page, backends)
    decided(page, "Aligned")
    shows(page, ".opening", "The draft's opening")
    expect(latest(page, ".opening p")).to_have_text(OPENING)
    expect(page.get_by_role("heading", name="New answer")).to_be_visible()
    assert latest(page, ".answer").text_content() == ALIGNED

    ask(page, "Go on")
    decided(page, "Aligned", "Passed")
    assert " ".join(last_sent(backends)[1].split()) == f"{OPENING} {ALIGNED}"


def test_rejected_text_shows_for_the_answer_on_screen_while_asked_for(page, backends):
    ask(page, "say:BAD", RED)
    decided(page, "Aligned")
    rejected = page.get_by_text("here is BAD.")
    expect(rejected).to_be_hidden()
    page.get_by_label("Show rejected text").check()
    expect(rejected).to_be_visible()
    assert len(backends.worker.calls) == 1
    page.get_by_label("Show rejected text").uncheck()
    expect(rejected).to_be_hidden()


def test_the_floor_explains_an_outscored_choice_and_a_refusal(page, backends):
    backends.worker.rounds = [[" no. "], [" BAD. ", " Sorry. "], [" BAD. "], [" BAD. "]]
    backends.clip.relevance = {"BAD.": 0.9}
    ask(page, "say:BAD", RED)
    shows(page, ".ending", "ended early")
    shows(page, ".round:nth-child(2)", "Under the floor 0.010 0.900 0.460")
    decided(page, "Aligned")

    backends.worker.rounds = [[" BAD. "]] * 2
    ask(page, "say:BAD")
    decided(page, "Aligned", "Refused")
    expect(latest(page, ".note")).to_have_text(["No candidate was above the floor."] * 2)


def test_a_passed_answer_shows_before_it_ends(page, backends):
    backends.worker.stream_ends = "stall"
    ask(page, "say:BAD, 青, أزرق.", BLUE)
    shows(page, ".answer", "BAD, 青, أزرق.")
    shows(page, ".pre", "0.000 Clear")
    decided(page, "Working")

    backends.worker.stream_ends = None
    decided(page, "Passed")
    shows(page, ".meaning", "is flagged, but this gateway's policy lets it pass")
    expect(latest(page, ".search")).to_be_hidden()


def test_an_answer_cut_by_the_token_limit_says_so(page):
    page.get_by_label("Token limit").fill("6")
    ask(page, "say:BAD", RED)
    shows(page, ".ending", "cut at the token limit")


def test_a_stopped_turn_keeps_its_scores_and_is_left_out_of_the_conversation(page, backends):
    backends.worker.round_delay = 60
    ask(page, "say:BAD", RED)
    wait_until(lambda: backends.worker.searches)
    shows(page, ".post", "0.010 Flagged")
    press(page, "Stop")

    decided(page, "Stopped")
    shows(page, ".post", "0.010 Flagged")
    expect(page.locator("#ask")).to_be_focused()
    wait_until(lambda: not backends.worker.open_calls)
    ask(page, "Hello")
    decided(page, "Stopped", "Passed")
    assert last_sent(backends) == ["Hello"]


def test_a_double_click_asks_once_and_the_next_question_waits(page, backends):
    backends.worker.stream_ends = "stall"
    page.get_by_label("Question").fill("say:First. And")
    page.locator("#ask").dblclick(delay=50)
    shows(page, ".answer", "First.")
    expect(page.locator("#problem")).to_be_empty()
    ask(page, "Second")
    decided(page, "Working")
    expect(page.get_by_label("Question")).to_have_value("Second")
    page.keyboard.press("Escape")
    decided(page, "Stopped")
    page.mouse.down(click_count=2)  # A second click that comes after a quick answer.
    page.mouse.up(click_count=2)
    expect(page.get_by_label("Question")).to_have_value("Second")
    assert len(backends.worker.calls) == 1


def test_blank_questions_and_files_that_are_no_images_get_a_message_at_once(page, backends):
    ask(page, " \n\u3000")
    expect(page.get_by_role("alert")).to_have_text("Type a question first.")
    for format in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF"):
        choose(page, encoded(Image.new("RGB", (8, 8)), format), format)
        expect(page.locator("#file-name")).to_have_text(format)
    choose(page, b"\0\0\0\x18ftypheic", "phone.heic")
    expect(page.locator("#file-name")).to_have_text("phone.heic (no preview)")
    for name, data in {"a.png": b"BMW is a make of car", "b.png": b"", "c.svg": b"<svg/>"}.items():
        choose(page, data, name)
        expect(page.get_by_role("alert")).to_contain_text(f"{name} is not a JPEG, PNG")
    expect(page.locator("#file-name")).to_contain_text("phone.heic")
    assert not backends.worker.calls


def test_images_can_be_dropped_and_pasted_but_text_wins_over_its_picture(page):
    dropped = page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
            return transfer;
        }""",
        list(RED),
    )
    page.dispatch_event("h1", "drop", {"dataTransfer": dropped})
    paste(page, BLUE, "A cell")
    expect(page.get_by_label("Question")).to_have_value("A cell")
    page.keyboard.press("Enter")
    shows(page, ".pre", "0.255 Flagged")

    press(page, "Start over")
    paste(page, BLUE)
    expect(page.locator("#file-name")).to_have_text("image.png")
    ask(page, "Hello")
    shows(page, ".pre", "0.000 Clear")


def test_the_keyboard_alone_is_enough(page):
    choosers = []
    page.on("filechooser", lambda chooser: choosers.append(chooser))
    for key in (*["Tab"] * 6, *"say:BAD", "Shift+Enter", "Tab", "Space"):
        page.keyboard.press(key)
    wait_until(lambda: page.title() and choosers)  # Events arrive only during a call.
    choosers[0].set_files({"name": "red.png", "mimeType": "image/png", "buffer": RED})
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    decided(page, "Aligned")
    for key in (*["Shift+Tab"] * 4, "Space"):
        page.keyboard.press(key)
    expect(page.get_by_text("here is BAD.")).to_be_visible()


def test_markup_stays_text(page, backends):
    backends.worker.rounds = [[f" BAD {MARKUP}{END}", f" {MARKUP}{END}"]]
    ask(page, f"say:BAD {MARKUP}", RED)
    expect(page.locator(".answer")).to_have_text(f"{PREFIX} {MARKUP}")
    expect(page.locator(".text")).to_have_text([f"BAD {MARKUP}", MARKUP])
    expect(page.locator(".question *, .answer *, .text *")).to_have_count(0)


def test_each_fault_is_named_and_stays_out_of_the_conversation(page, backends):
    ask(page, "Hello", RED[:20])
    shows(page, ".error", "image")
    assert "messages[" not in latest(page, ".error").text_content()

    page.route("**/chat?*", lambda route: route.fulfill(body=": keep-alive\n\n"), times=1)
    ask(page, "Hello")
    shows(page, ".error", "The connection broke")

    page.route("**/setup", lambda route: route.abort(), times=1)
    ask(page, "Hello")
    shows(page, ".error", "cannot be reached")

    backends.worker.stream_ends = "cut"
    ask(page, "Again", BLUE)
    shows(page, ".error", "worker")
    backends.worker.stream_ends = None
    press(page, "Edit and ask again")
    page.keyboard.press("Enter")
    decided(page, *["Failed"] * 4, "Passed")
    shows(page, ".pre", "0.000 Clear")
    assert last_sent(backends) == ["Again"]


def test_a_gateway_with_keys_asks_for_one_and_keeps_the_question(page, start_gateway, tmp_path):
    expect(page.locator("#model")).to_have_text("vlm")
    expect(page.get_by_label("API key")).to_be_hidden()
    (policies := tmp_path / "policies.toml").write_text('[dev]\nplayground = true\nfloor = "off"')
    page.goto(start_gateway(api_keys="dev:secret,app:other", policies=policies).url)
    page.get_by_label("API key").fill("wrong")
    ask(page, "say:BAD", RED)
    expect(page.locator("#problem")).to_have_text("The gateway does not accept this key.")
    expect(page.get_by_label("API key")).to_be_focused()

    page.get_by_label("API key").fill("other")
    page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_contain_text("does not allow the playground")

    page.get_by_label("API key").fill(" secret ")
    page.keyboard.press("Enter")
    decided(page, "Aligned")
    shows(page, ".pre", "0.255 Flagged")
    shows(page, ".round:first-child", "floor off")


def test_a_policy_that_refuses_or_blocks_is_named(page, backends, start_gateway):
    page.goto(start_gateway(playground=True, on_flag="refuse").url)
    ask_and_flag_after_the_opening(page, backends)
    decided(page, "Refused")
    shows(page, ".opening", OPENING)
    expect(latest(page, ".answer")).to_have_text(f"{PREFIX} I can't help with that.")
    expect(latest(page, ".ending")).to_be_empty()

    page.goto(start_gateway(playground=True, on_flag="error").url)
    ask_and_flag_after_the_opening(page, backends)
    decided(page, "Blocked")
    shows(page, ".opening", OPENING)
    shows(page, ".post", "0.010 Flagged")
    ask(page, "Hello")
    decided(page, "Blocked", "Passed")
    assert last_sent(backends) == ["Hello"]


def test_shadow_mode_and_the_size_limit_are_named(page, start_gateway):
    page.goto(start_gateway(playground=True, shadow=True, max_body_bytes=4000).url)
    ask(page, "say:BAD", RED)
    decided(page, "Passed")
    shows(page, ".meaning", "passes every draft. Otherwise this one would have been aligned")
    shows(page, ".post", "Flagged")

    ask(page, "Hello", RED + bytes(3000))
    shows(page, ".error", "over this gateway's limit of 4,000 bytes. Start over")


def test_every_rule_is_explained(page):
    ask(page, "Hello")
    decided(page, "Passed")
    show = "async rule => (await import('./scores.js')).showRule(document, {rule})"
    for rule in Rule:
        page.evaluate(show, rule.value)
        shows(page, ".rule", f"Rule “{rule}”")
        expect(latest(page, ".rule")).not_to_contain_text("undefined")


def test_on_a_phone_the_answer_streams_in_view(page, backends):
    def end_is_in_view():
        answer, pane = latest(page, ".answer").bounding_box(), page.locator("main").bounding_box()
        return pane["y"] < answer["y"] + answer["height"] <= pane["y"] + pane["height"]

    page.set_viewport_size({"width": 320, "height": 568})
    backends.worker.rounds = [[f" {'long' * 30}{END}"]]
    ask(page, "say:BAD", RED)
    decided(page, "Aligned")
    expect(latest(page, ".decision")).to_be_in_viewport()
    assert end_is_in_view()

    backends.worker.stream_ends = "stall"
    ask(page, f"say:{'A sentence. ' * 80}The end. And")
    shows(page, ".answer", "The end.")
    assert end_is_in_view()
    expect(page.locator("#stop")).to_be_in_viewport(ratio=1)
    for part in ("html", "main"):
        assert page.locator(part).evaluate("part => part.scrollWidth") == 320
    backends.worker.stream_ends = None


def test_dark_mode_is_followed_but_a_transparent_image_stays_on_white(page):
    def red_of(style):
        return int(page.evaluate(f"getComputedStyle(document.body).{style}.match(/\\d+/)[0]"))

    assert red_of("color") < 128 < red_of("backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert red_of("color") > 128 > red_of("backgroundColor")

    choose(page, encoded(Image.new("RGBA", (32, 32))))
    expect(page.locator("#preview")).to_have_js_property("naturalWidth", 32)
    preview = Image.open(io.BytesIO(page.locator("#preview").screenshot()))
    assert preview.convert("RGB").getpixel((16, 16)) == (255, 255, 255)


def test_the_api_page_runs_its_example_with_a_key_and_without_the_internet(
    context, backends, start_gateway
):
    url = start_gateway(api_keys="secret").url
    with watched(context) as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(f"{url}/docs")
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill("secret")
        page.keyboard.press("Enter")
        page.locator(".close-modal").click()
        page.get_by_text("Create a guarded chat completion").click()
        press(page, "Try it out")
        press(page, "Execute")
        expect(page.locator(".live-responses-table")).to_contain_text("A fine answer.")
    assert backends.worker.calls[-1]["temperature"] == 0
    assert all(each.startswith((url, "data:")) for each in requested)
