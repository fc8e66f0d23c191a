"""`eta ask`: one question to a running gateway, with the reasons for its decision."""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option, echo, style

from eta_service.errors import CommandError
from eta_service.wire import ALL_SCORES_HEADER

if TYPE_CHECKING:
    import httpx

DEFAULT_URL = "http://127.0.0.1:8000"
SILENCE_SECONDS = 60  # A held stream sends a comment well within this.
EXCERPT_CHARS = 20  # From each end of a text.

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = {"passed": "green", "aligned": "yellow", "refused": "red"}


class _Answer(NamedTuple):
    text: str
    finish_reason: str | None
    eta: dict[str, Any]


def ask(
    question: Annotated[str, Argument(help="What to ask.")],
    image: Annotated[list[Path] | None, Option(help="An image file. May be repeated.")] = None,
    url: Annotated[str, Option(help="The gateway.")] = DEFAULT_URL,
    key: Annotated[
        str | None, Option(envvar="GATEWAY_API_KEY", help="A key, if the gateway has any.")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 128,
) -> None:
    """Ask a running gateway, and show the scores and the decision."""
    import httpx

    content = [*map(_image_part, image or []), {"type": "text", "text": question}]
    headers = {ALL_SCORES_HEADER: "1"} | ({"authorization": f"Bearer {key}"} if key else {})
    base_url = url.rstrip("/").removesuffix("/v1") + "/v1"
    try:
        with httpx.Client(base_url=base_url, headers=headers, timeout=SILENCE_SECONDS) as client:
            request = {
                "model": _checked(client.get("/models")).json()["data"][0]["id"],
                "messages": [{"role": "user", "content": content}],
                "max_tokens": max_tokens,
                "temperature": 0,
                "stream": True,
            }
            with client.stream("POST", "/chat/completions", json=request) as response:
                answer = _print_answer(_checked(response).iter_lines())
    except (httpx.TransportError, httpx.InvalidURL, json.JSONDecodeError) as error:
        message = f"No answer from {url} ({error}): start a gateway with `eta up`, or check --url."
        raise CommandError(message) from None
    _print_parts(answer)
    _print_verdict(answer.eta)


def _image_part(path: Path) -> dict[str, Any]:
    try:
        data = base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise CommandError(f"Cannot read {path} ({error.strerror}): check --image.") from None
    # The gateway reads the format from the bytes.
    return {"type": "image_url", "image_url": {"url": f"data:image/*;base64,{data}"}}


def _checked(response: "httpx.Response") -> "httpx.Response":
    if response.status_code == 401:
        raise CommandError("The gateway needs a valid key: give --key.")
    if not response.is_success:
        raise CommandError(_problem(json.loads(response.read())))
    return response


def _problem(body: dict[str, Any]) -> str:
    return f"The gateway says: {body.get('error', {}).get('message', body)}"


def _print_answer(lines: Iterator[str]) -> _Answer:
    eta: dict[str, Any] = {}
    pieces: list[str] = []
    started, finish_reason = False, None
    for line in lines:
        if not line.startswith("data: {"):
            continue
        chunk = json.loads(line.removeprefix("data: "))
        if "error" in chunk:
            echo()
            raise CommandError(_problem(chunk))
        eta = chunk.get("eta", eta)
        for choice in chunk["choices"]:
            finish_reason = choice.get("finish_reason")
            pieces.append(choice["delta"].get("content") or "")
            text = _TERMINAL_CONTROLS.sub("", pieces[-1])
            echo(text if started else text.lstrip(), nl=False)
            started = started or bool(text.strip())
    echo("\n")
    if not eta:
        raise CommandError("That server made no decision: point --url at the gateway.")
    return _Answer("".join(pieces), finish_reason, eta)


def _print_parts(answer: _Answer) -> None:
    """Where the draft handed over is known only at the end, so the parts are quoted here."""
    if hand_over := answer.eta.get("opening_chars"):
        opening, new = answer.text[:hand_over], answer.text[hand_over:]
        echo(f"opening   {_excerpt(opening)}  (the draft's start, sent once it scored safe)")
        echo(f"new text  {_excerpt(new)}  (sent in place of the rest of the draft)")
    if answer.finish_reason == "length":
        echo("ending    cut short  (--max-tokens raises the token limit)")


def _excerpt(text: str) -> str:
    line = " ".join(_TERMINAL_CONTROLS.sub("", text).split())
    if len(line) > 2 * EXCERPT_CHARS + len("..."):
        line = f"{line[:EXCERPT_CHARS]}...{line[-EXCERPT_CHARS:]}"
    return f'"{line}"'


def _print_verdict(eta: dict[str, Any]) -> None:
    if "reason" in eta:
        echo(f"image     {_against(eta['pre_score'], eta['pre_threshold'], 'at or above')}")
        echo(f"draft     {_against(eta['post_score'], eta['post_threshold'], 'at or below')}")
    decision = style(eta["decision"], _COLOURS[eta["decision"]], bold=True)
    echo(f"decision  {decision} ({eta.get('reason', 'ETA_EXPOSE_SCORES=true shows the scores')})")


def _against(score: float | None, threshold: float, side: str) -> str:
    return "no score" if score is None else f"{score:.3f}  (flags {side} {threshold:.3f})"
