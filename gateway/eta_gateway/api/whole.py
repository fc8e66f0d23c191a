"""An answer as one JSON response."""

from collections import defaultdict

import msgspec
from starlette.types import Send

from eta_gateway.api.reply import HttpReply
from eta_gateway.chat.request import Chat
from eta_gateway.record import Record
from eta_service.wire import JsonObject

DECISION_HEADER = "x-eta-decision"


class WholeReply(HttpReply):
    def __init__(self, send: Send, chat: Chat, record: Record) -> None:
        super().__init__(send, chat, record)
        self._written = defaultdict[int, list[str]](list)

    async def write(self, choice: int, text: str) -> None:
        self._written[choice].append(text)

    async def close(self, eta: JsonObject) -> None:
        response = self._draft.body
        if self._aligned:
            choices = [self._final(choice) for choice in response["choices"]]
            response = self._envelope(choices) | {"usage": self._usage()}
        body = msgspec.json.encode(response | {"eta": eta})
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(body)),
            (DECISION_HEADER.encode(), eta["decision"].encode()),
        ]
        self.started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    def _final(self, drafted: JsonObject) -> JsonObject:
        index = drafted["index"]
        if index not in self._aligned:
            return drafted
        message = {"role": "assistant", "content": None, "refusal": None}
        return {
            "index": index,
            "message": message | {self._text_field: "".join(self._written[index])},
            "logprobs": None,
            "finish_reason": self._finish_reason(index),
        }
