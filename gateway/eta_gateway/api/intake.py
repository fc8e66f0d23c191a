"""Builds the `Turn`. Every protocol's requests pass here, so none can skip a check."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from eta_gateway.api.bodies import work_on
from eta_gateway.api.protocol import Asked
from eta_gateway.backends.catalog import Catalog
from eta_gateway.images.loader import PictureLoader
from eta_gateway.method.signs import Signs, prompt_texts, read_signs, text_of
from eta_gateway.method.turn import Turn
from eta_gateway.settings import Settings
from eta_service.errors import ApiError, bad_request
from eta_service.wire import MAX_QUESTION_CHARACTERS, JsonObject

MAX_TEXT_CHARS = 8_000_000


class _Survey(NamedTuple):
    signs: Signs
    question: str
    images: dict[str, JsonObject]
    """Each `image_url` object, by its place."""
    latest_images: list[str]
    overhead: int


class Intake:
    def __init__(self, settings: Settings, catalog: Catalog, pictures: PictureLoader) -> None:
        self._settings = settings
        self._catalog = catalog
        self._pictures = pictures

    async def turn(self, asked: Asked, reserve: Callable[[int], None], owner: str | None) -> Turn:
        """It takes over `asked`'s messages, and puts each picture in the place of its URL."""
        survey = await work_on(asked.large, self._survey, asked)
        reserve(survey.overhead)
        model = await self._catalog.resolve(asked.model)
        urls = {place: image["url"] for place, image in survey.images.items()}
        pictures = await self._pictures.load(urls, reserve, owner) if urls else {}
        for place, picture in pictures.items():
            survey.images[place]["url"] = picture.data_url
        if asked.keeper:
            await asked.keeper.keep_input(reserve)
        return Turn(
            model,
            asked.messages,
            asked.options,
            pictures=list({picture.digest: picture for picture in pictures.values()}.values()),
            latest_pictures=frozenset(pictures[place].digest for place in survey.latest_images),
            question=survey.question,
            signs=survey.signs,
        )

    def _survey(self, asked: Asked) -> _Survey:
        settings, messages, choices = self._settings, asked.messages, asked.options.get("n", 1)
        if choices > settings.max_choices:
            raise bad_request(f"`n` is over the limit of {settings.max_choices}.", "n")

        images: dict[str, JsonObject] = {}
        latest: list[str] = []
        last_user: JsonObject = {}
        for i, message in enumerate(messages):
            if message["role"] == "user":
                last_user, latest = message, []
            content = message.get("content")
            for j, part in enumerate(content if isinstance(content, list) else ()):
                if part["type"] == "image_url":
                    image, own = part["image_url"], f"messages[{i}].content[{j}].image_url"
                    latest.append(place := asked.image_params.get(id(image), own))
                    images[place] = image
        if len(images) > settings.max_images:
            problem = f"The request holds more than the limit of {settings.max_images} images."
            raise bad_request(problem, asked.messages_param)

        texts = prompt_texts(messages, asked.options)
        if sum(map(len, texts)) > MAX_TEXT_CHARS:
            problem = f"The request holds over {MAX_TEXT_CHARS:,} characters of text."
            raise ApiError(413, "body_too_large", problem)
        signs = read_signs(messages, asked.options, texts, settings.turn_markers)
        # Each choice is scored with a copy of the prefill.
        prefills = sys.getsizeof(signs.prefill) * choices if signs.prefill else 0
        # Around a pasted document, the question is at the start or at the end.
        question = shortened(text_of(last_user), MAX_QUESTION_CHARACTERS)
        return _Survey(signs, question, images, latest, prefills)


def shortened(text: str, limit: int) -> str:
    """Its start and its end, if it is over the limit."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[: half - 1]}\n{text[-half:]}"
