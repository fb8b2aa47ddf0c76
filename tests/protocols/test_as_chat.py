"""A conversation is the same as chat whichever API it came on, or else it is not continued."""

import json

import pytest

from gateway.protocols import Messages, Responses
from gateway.protocols.fields import encode
from gateway.protocols.request import Prefix
from tests.harness import user

IMAGE = "data:image/png;base64,AAAA"
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": '{"at":1}'}}
AS_CHAT = {
    "model": "chat",
    "messages": [
        {"role": "system", "content": "Be brief"},
        user([{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": IMAGE}}]),
        {"role": "assistant", "content": "Wait", "reasoning_content": "Hm", "reasoning": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "A cat"},
        {"role": "assistant", "content": "It is"},
    ],
    "tools": [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": {}}}],
    "min_p": 0.1,
    "max_tokens": 5,
    "continue_final_message": True,
    "add_generation_prompt": False,
}


def request_of(protocol, **fields):
    return protocol(json.dumps({"model": "chat"} | fields).encode())


def continued(request):
    assert request.why_not_continued() is None
    return json.loads(encode(request.continuing(Prefix("It is", ""), 5).body))


def test_messages():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    said = [
        {"type": "thinking", "thinking": "Hm", "signature": ""},
        {"type": "text", "text": "Wait"},
        {"type": "tool_use", "id": "c", "name": "look", "input": {"at": 1}},
    ]
    turns = [
        user([{"type": "text", "text": "What?"}, image]),
        {"role": "assistant", "content": said},
        user([{"type": "tool_result", "tool_use_id": "c", "content": "A cat"}]),
    ]
    tools = [{"name": "look", "description": "Looks", "input_schema": {}}]
    request = request_of(Messages, system="Be brief", messages=turns, tools=tools, min_p=0.1, metadata={"user_id": "u"})
    assert continued(request) == AS_CHAT


def test_responses():
    items = [
        user([{"type": "input_text", "text": "What?"}, {"type": "input_image", "image_url": IMAGE}]),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": '{"at":1}'},
        {"type": "function_call_output", "call_id": "c", "output": "A cat"},
    ]
    tools = [{"type": "function", "name": "look", "description": "Looks", "parameters": {}}]
    request = request_of(Responses, instructions="Be brief", input=items, tools=tools, min_p=0.1, store=False)
    assert continued(request) == AS_CHAT


@pytest.mark.parametrize(
    ("protocol", "fields", "why"),
    [
        (Messages, {"messages": [user([{"type": "document"}])]}, "content blocks"),
        (Messages, {"messages": [user([7])]}, "malformed"),
        (Messages, {"messages": [user("Hi"), {"role": "assistant", "content": "So"}]}, "assistant message"),
        (Responses, {"input": "Hi", "tools": [{"type": "web_search"}]}, "not a function"),
        (Responses, {"input": "Hi", "tool_choice": "required"}, "tool call"),
        (Responses, {"input": "Hi", "text": {"format": {"type": "json_object"}}}, "constrained"),
        (Responses, {"input": [{"type": "item_reference", "id": "i"}]}, "input items"),
    ],
)
def test_what_would_be_lost_is_named(protocol, fields, why):
    assert why in request_of(protocol, **fields).why_not_continued()
