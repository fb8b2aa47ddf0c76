"""What llama.cpp does with tools, where /props says that the model's template has none.

Newer builds drop them. Older ones say the same, and yet use a second template for tools, or have a grammar make calls.
"""

from typing import Any

from gateway.engines.connection import Connection
from gateway.engines.faults import Fault

CAPS = "chat_template_caps"
TRIAL_TOOL = "look_up_the_tide"
TRIAL_FUNCTION = {"name": TRIAL_TOOL, "description": "A trial.", "parameters": {"type": "object", "properties": {}}}


class ToolTrials:
    def __init__(self) -> None:
        self._found: dict[str, dict[str, bool]] = {}  # by build, file and template

    async def corrected(self, props: dict[str, Any], connection: Connection, path: str, model: str) -> dict[str, Any]:
        """The page, with what its template has been seen to do. `path` is that of /apply-template."""
        if (props.get(CAPS) or {}).get("supports_tools") is not False:
            return props
        key = repr([props.get(name) for name in ("build_info", "model_path", "chat_template")])
        if key not in self._found and not props.get("is_sleeping"):  # to ask would wake it
            try:
                self._found[key] = await _try_tools(connection, path, model)
            except Fault as fault:
                if not fault.may_pass:
                    self._found[key] = {}
        return props | {CAPS: props[CAPS] | self._found.get(key, {})}


async def _try_tools(connection: Connection, path: str, model: str) -> dict[str, bool]:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
    tools = [{"type": "function", "function": TRIAL_FUNCTION}]
    with_tools, without = [
        (await connection.json(path, each)).get("prompt") for each in (body | {"tools": tools}, body)
    ]
    if TRIAL_TOOL in str(with_tools):
        return {"supports_tools": True}
    return {"supports_tool_calls": True} if with_tools != without else {}
