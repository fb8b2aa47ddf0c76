"""Puts a Messages request as a chat request."""

import re

from gateway.protocols.chat import form
from gateway.protocols.chat.form import Json
from gateway.protocols.errors import NoChatForm
from gateway.protocols.fields import Body, encode, field
from gateway.protocols.request import PLAIN_CONVERSION, Conversion

CONVERTED = ("messages", "system", "tools", "tool_choice", "thinking")
# Chat does not say which stop sequence ended an answer, and a format would begin again in the middle of the text.
NO_CHAT_FORM = ("stop_sequences", "output_format", "mcp_servers", "container")
HOSTED_ONLY = ("metadata", "service_tier", "cache_control", "context_management", "output_config")
BILLING_HEADER = "x-anthropic-billing-header"
BILLING_STAMP = re.compile(r"(?<=cch=).{5}(?=;)")  # it differs in each request


def chat_body(body: Body, conversion: Conversion = PLAIN_CONVERSION) -> Body:
    for name in NO_CHAT_FORM:
        if field(body, name):
            raise NoChatForm(f"`{name}`")
    output = field(body, "output_config") or {}
    if output.get("format"):
        raise NoChatForm("`output_config.format`")
    chat = form.other_fields(body, (*CONVERTED, *NO_CHAT_FORM, *HOSTED_ONLY))
    chat["messages"] = _system(field(body, "system"), conversion)
    for message in field(body, "messages"):
        chat["messages"] += _turns(message, conversion)
    if tools := field(body, "tools"):
        chat["tools"] = [_tool(tool) for tool in tools]
        chat |= _tool_choice(field(body, "tool_choice") or {})
    if conversion.passes_effort and output.get("effort"):
        chat["reasoning_effort"] = output["effort"]
    if conversion.passes_thinking_off and (field(body, "thinking") or {}).get("type") == "disabled":
        chat["chat_template_kwargs"] = {"enable_thinking": False} | (field(body, "chat_template_kwargs") or {})
    return chat


def _system(system: str | list[Json] | None, conversion: Conversion) -> list[Json]:
    text = ""
    for block in _blocks(system):
        is_header = block["text"].startswith(BILLING_HEADER)
        if is_header and conversion.billing_header == "blanked":
            text += BILLING_STAMP.sub("fffff", block["text"], count=1)
        elif not (is_header and conversion.billing_header == "dropped" and isinstance(system, list)):
            text += block["text"]
    return [{"role": "system", "content": text}] if text else []


def _turns(message: Json, conversion: Conversion) -> list[Json]:
    """In chat, each tool result is a turn of its own."""
    results, parts, calls, reasoning = [], [], [], ""
    for block in _blocks(message.get("content")):
        match block["type"]:
            case "thinking":
                reasoning += block["thinking"]
            case "tool_use":
                calls.append(form.tool_call(block["id"], block["name"], encode(block["input"]).decode()))
            case "tool_result":
                content = [_part(each) for each in _blocks(block.get("content"))]
                results.append(form.tool_result(block["tool_use_id"], content, conversion.result_separator))
            case _:
                parts.append(_part(block))
    if results and not (parts or calls or reasoning):
        return results
    turn = {"role": message["role"], "content": form.content_of(parts)} | form.reasoning_fields(reasoning)
    if calls:
        turn["tool_calls"] = calls
    return [turn, *results] if conversion.results_last else [*results, turn]


def _blocks(content: str | list[Json] | None) -> list[Json]:
    return [form.text_part(content)] if isinstance(content, str) else content or []


def _part(block: Json) -> Json:
    match block:
        case {"type": "text", "text": text}:
            return form.text_part(text)
        case {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}:
            return form.image_part(f"data:{media_type};base64,{data}")
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return form.image_part(url)
    raise NoChatForm("one of its content blocks")


def _tool(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise NoChatForm("a tool that is not a function")
    function = {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def _tool_choice(choice: Json) -> Json:
    fields: Json = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    if kind := choice.get("type"):
        fields["tool_choice"] = kind if kind in ("auto", "none") else "required"
    return fields
