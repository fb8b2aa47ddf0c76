"""What llama.cpp does with tools, where /props says that the model's template has none.

Newer builds drop them. Older ones say the same, and yet use a second template for tools, or have a grammar make calls.
"""

from typing import Any

from gateway.engines.connection import Connection
from gateway.engines.faults import Fault

CAPS = "chat_template_caps"
TRIAL_TOOL = "look_up_the_tide"
TRIAL_FUNCTION = {"name": TRIAL_TOOL, "description": "A trial.", "parameters": {"type": "object", "properties": {}}}


def has_tools(props: dict[str, Any]) -> bool | None:
    """Whether the model is shown them. None if the page does not say."""
    return (props.get(CAPS) or {}).get("supports_tools")


def has_tool_calls(props: dict[str, Any]) -> bool | None:
    return has_tools(props) or (props.get(CAPS) or {}).get("supports_tool_calls")


class ToolTrials:
    def __init__(self) -> None:
        self._found: dict[str, dict[str, bool]] = {}  # by build, file and template

    def is_due(self, props: dict[str, Any]) -> bool:
        """Not while the model sleeps, since to ask would wake it."""
        return has_tools(props) is False and _key(props) not in self._found and not props.get("is_sleeping")

    async def corrected(
        self, props: dict[str, Any], connection: Connection, path: str, model: str, timeout: float = 5
    ) -> dict[str, Any]:
        """The page, with what its template has been seen to do. `path` is that of /apply-template."""
        if has_tools(props) is not False:
            return props
        if self.is_due(props):
            try:
                self._found[_key(props)] = await _try_tools(connection, path, model, timeout)
            except Fault as fault:
                if not fault.may_pass:
                    self._found[_key(props)] = {}
        return props | {CAPS: props[CAPS] | self._found.get(_key(props), {})}


def _key(props: dict[str, Any]) -> str:
    return repr([props.get(name) for name in ("build_info", "model_path", "chat_template")])


async def _try_tools(connection: Connection, path: str, model: str, timeout: float) -> dict[str, bool]:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
    tools = [{"type": "function", "function": TRIAL_FUNCTION}]
    with_tools, without = [
        (await connection.json(path, each, timeout)).get("prompt") for each in (body | {"tools": tools}, body)
    ]
    if TRIAL_TOOL in str(with_tools):
        return {"supports_tools": True}
    return {"supports_tool_calls": True} if with_tools != without else {}
