"""A request's tools, as the plain functions that a worker knows."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import asdict

from eta_gateway.api.chat.parse import checked, without_nulls
from eta_gateway.api.responses import schema
from eta_service.errors import ApiError, bad_request
from eta_service.wire import JsonObject


class Tools(NamedTuple):
    options: JsonObject
    """The worker's fields."""
    namespaced: dict[str, JsonObject]
    """The namespace and name of each function that has one, by the worker's name for it."""


def worker_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def read_tools(request: schema.ResponsesRequest) -> Tools:
    functions: dict[str, JsonObject] = {}
    namespaced: dict[str, JsonObject] = {}
    for place, namespace, function in _functions(request.tools, "tools", None):
        if (name := worker_name(namespace, function.name)) in functions:
            raise bad_request(f"Invalid `{place}.name`: two tools are `{name}`.", f"{place}.name")
        functions[name] = without_nulls(asdict(function)) | {"name": name}
        if namespace:
            namespaced[name] = {"namespace": namespace, "name": function.name}

    def known(chosen: schema.ChosenFunction) -> str:
        if (name := worker_name(chosen.namespace, chosen.name)) not in functions:
            raise bad_request(f"`tool_choice` names `{name}`, which `tools` lacks.", "tool_choice")
        return name

    choice: str | JsonObject
    match request.tool_choice:
        case str(mode):
            choice = mode
        case {"type": "function"} as given:
            name = known(checked(given, schema.ChosenFunction, place="tool_choice"))
            choice = {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools"} as given:  # Engines lack it, so they get only those tools.
            allowed = checked(given, schema.AllowedTools, place="tool_choice")
            functions = {name: functions[name] for name in map(known, allowed.tools)}
            choice = allowed.mode
        case other:
            raise _not_a_function(other, "tool_choice")

    options: JsonObject = {}
    if functions:
        options["tools"] = [{"type": "function", "function": f} for f in functions.values()]
        options["parallel_tool_calls"] = request.parallel_tool_calls
    if choice != "auto" and (functions or choice != "none"):
        options["tool_choice"] = choice
    return Tools(without_nulls(options), namespaced)


def _functions(
    tools: list[JsonObject], field: str, namespace: str | None
) -> Iterator[tuple[str, str | None, schema.Function]]:
    for i, tool in enumerate(tools):
        place = f"{field}[{i}]"
        if tool.get("type") == "function":
            yield place, namespace, checked(tool, schema.Function, place=place)
        elif tool.get("type") == "namespace" and not namespace:
            group = checked(tool, schema.Namespace, place=place)
            members = list(_functions(group.tools, f"{place}.tools", group.name))
            for *_, first in members[:1]:  # The model reads the group's description once.
                texts = filter(None, [group.description, first.description])
                first.description = "\n".join(texts) or None
            yield from members
        else:
            raise _not_a_function(tool, place)


def _not_a_function(tool: JsonObject, place: str) -> ApiError:
    return bad_request(
        f"The tool `{tool.get('type')!s:.64}` in `{place}` is not supported: the gateway runs no "
        'tools, and its worker calls only functions. Turn it off, or declare it as a "function" '
        "tool and run it in your client.",
        f"{place}.type",
    )
