"""From messages to the text that the model reads, and the images that go in it."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec
from jinja2 import TemplateError

from eta_service.errors import ApiError, bad_request
from eta_service.images import bad_image, data_url_bytes, is_data_url
from eta_worker.request import ChatRequest, ImagePart, Message

WORD_JOINER = "\u2060"


@dataclass(frozen=True)
class Prompt:
    text: str
    images: list[bytes]
    add_special_tokens: bool
    context: int
    reserved: int
    """Tokens of the context that the answer needs."""

    def check_length(self, tokens: int) -> None:
        """Refuse a prompt that is known to have at least this many tokens, if that is too many."""
        if tokens + self.reserved > self.context:
            raise ApiError(
                400,
                "context_length_exceeded",
                f"This model's maximum context length is {self.context} tokens, but the messages "
                f"take at least {tokens} and the answer {self.reserved}. "
                "Shorten the messages or lower max_tokens.",
                param="messages",
            )


class ChatTemplate:
    def __init__(self, processor: Any, context: int) -> None:
        self._processor = processor
        self._context = context
        tokenizer = processor.tokenizer
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        special = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        special.update(processor.all_special_multimodal_tokens)
        self._control_token = re.compile("|".join(map(re.escape, special)))

    def render(self, request: ChatRequest) -> Prompt:
        try:
            text = self._processor.apply_chat_template(
                [self._turn(message) for message in request.messages],
                add_generation_prompt=request.add_generation_prompt,
                continue_final_message=request.continue_final_message,
                **msgspec.to_builtins(request.chat_template_kwargs),
            )
        except (TemplateError, ValueError) as error:
            message = f"The model's chat template refuses these messages: {error}"
            raise bad_request(message, "messages") from None
        parts = [part for message in request.messages for part in message.parts]
        bos = self._processor.tokenizer.bos_token
        prompt = Prompt(
            text,
            images=[_image_bytes(part) for part in parts if isinstance(part, ImagePart)],
            add_special_tokens=not (bos and text.startswith(bos)),
            context=self._context,
            reserved=request.token_limit or max(request.min_tokens, 1),
        )
        prompt.check_length(len(text) // self._longest_token)  # Tokenising megabytes is slow.
        return prompt

    def _turn(self, message: Message) -> dict[str, object]:
        content: list[dict[str, str]] = []
        for part in message.parts:
            if isinstance(part, ImagePart):
                content.append({"type": "image"})
            else:
                # The line break keeps two parts from spelling a control token between them.
                gap = "\n" if content and content[-1]["type"] == "text" else ""
                content.append({"type": "text", "text": gap + self._as_text(part.text)})
        return {"role": message.role.replace("developer", "system"), "content": content}

    def _as_text(self, text: str) -> str:
        """Break up control tokens with an invisible character, which suits every processor."""
        return self._control_token.sub(lambda token: token[0][0] + WORD_JOINER + token[0][1:], text)


def _image_bytes(part: ImagePart) -> bytes:
    if not is_data_url(part.image_url.url):
        raise bad_image("The embedded worker fetches nothing: give image_url as a data URL.")
    return data_url_bytes(part.image_url.url)
