"""Puts a Responses request as a chat request."""

from gateway.protocols.chat import form
from gateway.protocols.chat.form import Json
from gateway.protocols.errors import NoChatForm
from gateway.protocols.fields import Body, field

CONVERTED = ("input", "instructions", "tools", "max_output_tokens", "reasoning", "text")
NO_CHAT_FORM = ("prompt", "top_logprobs", "max_tool_calls")
HOSTED_ONLY = ("store", "include", "metadata", "truncation", "service_tier", "prompt_cache_key", "stream_options",
               "safety_identifier", "previous_response_id", "conversation", "background")  # fmt: skip


def chat_body(body: Body) -> Body:
    for name in NO_CHAT_FORM:
        if field(body, name):
            raise NoChatForm(f"`{name}`")
    if "message.output_text.logprobs" in (field(body, "include") or ()):
        raise NoChatForm("its logprobs")
    chat = form.other_fields(body, (*CONVERTED, *NO_CHAT_FORM, *HOSTED_ONLY))
    chat["messages"] = _turns(field(body, "instructions"), field(body, "input"))
    if tools := field(body, "tools"):
        chat["tools"] = [_tool(tool) for tool in tools]
    settings = {
        "max_tokens": field(body, "max_output_tokens"),
        "reasoning_effort": (field(body, "reasoning") or {}).get("effort"),
        "response_format": (field(body, "text") or {}).get("format"),  # any but plain text is not continued
    }
    return chat | {name: value for name, value in settings.items() if value is not None}


def _turns(instructions: str | None, items: str | list[Json]) -> list[Json]:
    turns: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        match item.get("type") or "message":
            case "message" if item["role"] == "assistant":
                _assistant_turn(turns, "content")["content"] = form.content_of(_parts(item["content"]))
            case "message":
                turns.append({"role": item["role"], "content": form.content_of(_parts(item["content"]))})
            case "reasoning":
                turns.append({"role": "assistant", "content": ""} | form.reasoning_fields(_reasoning(item)))
            case "function_call":
                call = form.tool_call(item["call_id"], item["name"], item["arguments"])
                _assistant_turn(turns).setdefault("tool_calls", []).append(call)
            case "function_call_output":
                turns.append(form.tool_result(item["call_id"], _parts(item["output"])))
            case _:
                raise NoChatForm("one of its input items")
    return turns


def _assistant_turn(turns: list[Json], without: str = "") -> Json:
    """Reasoning, text and calls are items of their own, and in chat one turn. It must still be `without` that field."""
    if not turns or turns[-1]["role"] != "assistant" or turns[-1].get(without):
        turns.append({"role": "assistant", "content": ""})
    return turns[-1]


def _reasoning(item: Json) -> str:
    text = "".join(part["text"] for part in item.get("content") or item.get("summary") or ())
    if not text and item.get("encrypted_content"):
        raise NoChatForm("encrypted reasoning")
    return text


def _parts(content: str | list[Json]) -> list[Json]:
    return [form.text_part(content)] if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Json) -> Json:
    match part:
        case {"type": "input_text" | "output_text", "text": text}:
            return form.text_part(text)
        case {"type": "input_image", "image_url": str(url)}:
            return form.image_part(url)
    raise NoChatForm("one of its content parts")


def _tool(tool: Json) -> Json:
    if tool["type"] != "function":
        raise NoChatForm("a tool that is not a function")
    return {"type": "function", "function": {name: value for name, value in tool.items() if name != "type"}}
