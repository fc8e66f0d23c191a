"""Says a chat request as a request for a response, and its output as a chat message."""


def as_responses_request(chat):
    request = dict(chat)
    request["input"] = [item for message in request.pop("messages") for item in as_items(message)]
    if "max_tokens" in request:
        request["max_output_tokens"] = request.pop("max_tokens")
    if "response_format" in request:
        request["text"] = {"format": flat(request.pop("response_format"))}
    if "tools" in request:
        request["tools"] = [flat(tool) for tool in request["tools"]]
    if isinstance(request.get("tool_choice"), dict):
        request["tool_choice"] = flat(request["tool_choice"])
    return request


def flat(typed):
    return {"type": typed["type"]} | typed.get(typed["type"], {})


def as_items(message):
    content = message.get("content")
    if isinstance(content, list):
        content = [as_part(part) for part in content]
    if message["role"] == "tool":
        yield {
            "type": "function_call_output",
            "call_id": message["tool_call_id"],
            "output": content,
        }
    elif content is not None:
        yield {"role": message["role"], "content": content}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def as_part(part):
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    return {"type": "input_image", "image_url": part["image_url"]["url"]}


def as_message(output):
    message = {"role": "assistant", "content": None}
    fields = {"output_text": "content", "refusal": "refusal", "reasoning_text": "reasoning"}
    for item in output:
        if item["type"] == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        for part in item.get("content", ()):
            field = fields[part["type"]]
            message[field] = (message.get(field) or "") + part.get("text", part.get("refusal"))
    return message
