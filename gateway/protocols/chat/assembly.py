"""Puts a chat stream together as one reply."""

from typing import Any

import msgspec

from gateway.protocols.chunks import Fields

TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal")


class Assembly:
    """Joins the events of a stream with one choice. Unknown fields keep their last value."""

    def __init__(self) -> None:
        self._reply: Fields = {}
        self._choice: dict[str, Any] = {"index": 0}
        self._message: dict[str, Any] = {"role": "assistant", "content": None}
        self._texts: dict[str, list[str]] = {}
        self._calls: dict[Any, dict[str, Any]] = {}
        self._arguments: dict[Any, list[str]] = {}

    def add(self, event: Fields) -> None:
        for name, value in event.items():
            if name != "choices":
                self._reply[name] = value
        for choice in msgspec.json.decode(event["choices"]) or () if "choices" in event else ():
            for name, value in (choice.pop("delta", None) or {}).items():
                if name == "tool_calls":
                    for call in value or ():
                        self._add_call(call)
                elif name in TEXT_FIELDS and isinstance(value, str):
                    self._texts.setdefault(name, []).append(value)
                elif value is not None:
                    self._message[name] = value
            self._choice |= {
                name: value for name, value in choice.items() if value is not None or name not in self._choice
            }

    def _add_call(self, delta: dict[str, Any]) -> None:
        index, function = delta.pop("index", None), delta.pop("function", None) or {}
        # Older Ollama gives every call the index 0, or none, so a new id starts a new call.
        known = [key for key in self._calls if key[0] == index and delta.get("id") in (None, "", key[1])]
        key = known[-1] if known else (index, delta.get("id"))
        call = self._calls.setdefault(key, {"id": None, "type": "function", "function": {}})
        arguments = function.pop("arguments", None) or ""
        self._arguments.setdefault(key, []).append(arguments if isinstance(arguments, str) else _json(arguments))
        call |= {name: value for name, value in delta.items() if value}
        call["function"] |= {name: value for name, value in function.items() if value}

    def reply(self) -> Fields:
        message = self._message | {name: "".join(pieces) for name, pieces in self._texts.items()}
        for key, call in self._calls.items():
            call["function"]["arguments"] = "".join(self._arguments[key])
        if self._calls:
            message["tool_calls"] = list(self._calls.values())
        elif message["content"] is None:
            message["content"] = ""
        return self._reply | {"object": "chat.completion", "choices": [self._choice | {"message": message}]}


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
