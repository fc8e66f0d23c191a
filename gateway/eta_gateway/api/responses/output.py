"""A response's output items, and the events that tell a stream of them."""

import io
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from eta_gateway.api.responses import ids
from eta_service.wire import JsonObject

Status = Literal["in_progress", "completed", "incomplete"]


class Kind(NamedTuple):
    name: str
    """Of its events, and of its one content part."""
    item_type: str
    id_prefix: str
    text_field: str


TEXT = Kind("output_text", "message", "msg", "text")
REFUSAL = Kind("refusal", "message", "msg", "refusal")
REASONING = Kind("reasoning_text", "reasoning", "rs", "text")
CALL = Kind("function_call_arguments", "function_call", "fc", "arguments")


class Events:
    """Numbers and frames a stream's events, and holds them until they are taken."""

    def __init__(self) -> None:
        self.count = 0
        self._ready: list[bytes] = []

    def add(self, name: str, fields: JsonObject) -> None:
        data = msgspec.json.encode({"type": name, "sequence_number": self.count, **fields})
        self._ready.append(b"event: %b\ndata: %b\n\n" % (name.encode(), data))
        self.count += 1

    def take(self) -> bytes:
        ready, self._ready = self._ready, []
        return b"".join(ready)


@dataclass(eq=False, slots=True)
class Item:
    kind: Kind
    id: str
    index: int
    call: JsonObject = field(default_factory=dict)
    """A call's id, name and namespace."""
    status: Status = "in_progress"
    text: io.StringIO = field(default_factory=io.StringIO)

    def json(self, text: str | None) -> JsonObject:
        """Without a text, it is the item as it is first announced."""
        item: JsonObject = {"id": self.id, "type": self.kind.item_type, "status": self.status}
        if self.kind is CALL:
            return item | self.call | {"arguments": text or ""}
        item["content"] = [] if text is None else [self.part(text)]
        return item | {"summary": []} if self.kind is REASONING else item | {"role": "assistant"}

    def part(self, text: str) -> JsonObject:
        part: JsonObject = {"type": self.kind.name, self.kind.text_field: text}
        return part | {"annotations": [], "logprobs": []} if self.kind is TEXT else part

    def place(self) -> JsonObject:
        place = {"item_id": self.id, "output_index": self.index}
        return place if self.kind is CALL else place | {"content_index": 0}


class Output:
    """One item is open at a time, as clients expect.

    A worker may go back to any call until it ends, so the items after a call wait until then.
    """

    def __init__(self, response_id: str, events: Events | None) -> None:
        self._response_id, self._events = response_id, events
        self._items: list[Item] = []
        self._opened = 0
        self._delta_fields: JsonObject = {}

    def add(self, kind: Kind) -> Item:
        index = len(self._items)
        self._items.append(Item(kind, ids.item_id(kind.id_prefix, self._response_id, index), index))
        return self._items[-1]

    def say(self, kind: Kind, text: str) -> None:
        goes_on = self._items and self._items[-1].kind is kind
        self.write(self._items[-1] if goes_on else self.add(kind), text)

    def write(self, item: Item, text: str) -> None:
        item.text.write(text)
        if item.index == self._opened - 1:
            self._delta(item, text)
        elif item.index == self._opened and not (item.index and self._open.kind is CALL):
            self._open_next()

    def close(self, status: Status) -> None:
        """`status` is the last item's. An empty answer is an empty message."""
        if not self._items:
            self.add(TEXT)
        while self._opened < len(self._items):
            self._open_next()
        self._close(self._open, status)

    def break_off(self) -> None:
        """No event says that the open item is done, or a client might run half a call."""
        if self._opened and self._open.status == "in_progress":
            self._open.status = "incomplete"

    def delivered(self) -> list[JsonObject]:
        return [item.json(item.text.getvalue()) for item in self._items[: self._opened]]

    @property
    def _open(self) -> Item:
        return self._items[self._opened - 1]

    def _open_next(self) -> None:
        if self._opened:
            self._close(self._open, "completed")
        self._opened += 1
        if not (events := self._events):
            return
        item = self._open
        events.add(
            "response.output_item.added", {"output_index": item.index, "item": item.json(None)}
        )
        if item.kind is not CALL:
            events.add("response.content_part.added", item.place() | {"part": item.part("")})
        self._delta_fields = item.place() | ({"logprobs": []} if item.kind is TEXT else {})
        self._delta(item, item.text.getvalue())

    def _delta(self, item: Item, text: str) -> None:
        if self._events and text:
            self._events.add(
                f"response.{item.kind.name}.delta", self._delta_fields | {"delta": text}
            )

    def _close(self, item: Item, status: Status) -> None:
        item.status = status
        if not (events := self._events):
            return
        kind, text = item.kind, item.text.getvalue()
        name = {"name": item.call["name"]} if kind is CALL else {}
        events.add(
            f"response.{kind.name}.done", self._delta_fields | name | {kind.text_field: text}
        )
        if kind is not CALL:
            events.add("response.content_part.done", item.place() | {"part": item.part(text)})
        events.add(
            "response.output_item.done", {"output_index": item.index, "item": item.json(text)}
        )
