"""The file of ETA_POLICIES: a TOML table for each key name. See docs/teams.md."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, ValidationError

from eta_gateway.method.policy import Policy
from eta_gateway.settings import Settings
from eta_service.errors import StartupError


class KeyPolicy(Policy):
    """A decision's policy, and what else may differ from one key name to another."""

    review: bool = True
    max_requests: PositiveInt

    @classmethod
    def from_settings(cls, settings: Settings) -> "KeyPolicy":
        return cls(**settings.model_dump(include=set(cls.model_fields)))


# The other three bound the load on the worker, which all keys share.
FIELDS = KeyPolicy.model_fields.keys() - {"early_search", "max_search_rounds", "search_timeout"}


def parse_policies(text: str, file: Path, default: KeyPolicy) -> dict[str, KeyPolicy]:
    """Each table's policy, by its name in lower case."""
    try:
        tables = _in_lower_case(tomllib.loads(text))
        return {name: _policy(name, table, default) for name, table in tables.items()}
    except (ValueError, RecursionError) as error:
        raise StartupError(f"The policies in {file} are wrong: {error}.") from None


def did_you_mean(word: str, known: set[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def _policy(name: str, table: Any, default: KeyPolicy) -> KeyPolicy:
    if not isinstance(table, dict):
        raise ValueError(f"{name} is not a table. Put each field under a line such as [support]")
    table = _in_lower_case(table)
    for field, value in table.items():
        if isinstance(value, dict):
            raise ValueError(f'write a name with a dot in quotes, as ["{name}.{field}"]')
        if field not in FIELDS:
            advice = did_you_mean(field.removeprefix("eta_"), FIELDS)
            raise ValueError(f"[{name}] cannot set {field}{advice}")
        if isinstance(value, bool) and KeyPolicy.model_fields[field].annotation is not bool:
            raise ValueError(f"[{name}] {field} cannot be true or false")  # It would count as 1.
    try:
        return KeyPolicy.model_validate(default.model_dump() | table)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise ValueError(f"[{name}] {error['loc'][0]}: {error['msg']}") from None


def _in_lower_case(table: dict[str, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for name, value in table.items():
        if name.lower() in lowered:
            raise ValueError(f"{name} is there twice")
        lowered[name.lower()] = value
    return lowered
