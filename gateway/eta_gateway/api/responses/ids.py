"""Ids are random. An item's holds its response's, so that a reference needs no index."""

import re
import secrets

_RESPONSE = re.compile(r"resp_[0-9a-f]{32}")
_ITEM = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]+")


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(16)}"


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def is_response_id(text: str) -> bool:
    return bool(_RESPONSE.fullmatch(text))


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:02x}"


def response_of(item: str) -> str | None:
    found = _ITEM.fullmatch(item)
    return f"resp_{found[1]}" if found else None
