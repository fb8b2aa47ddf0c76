"""The JSON Schema of routes.yaml as an editor sees the file: typed by YAML, and with its variables unexpanded."""

from typing import Any

from gateway.config.models import Config

VARIABLE = {"type": "string", "pattern": r"\$\{"}


def schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **_widen(Config.model_json_schema())}


def _widen(node: Any) -> Any:
    if isinstance(node, list):
        return [_widen(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: value if key in ("default", "enum") else _widen(value) for key, value in node.items()}
    node.pop("propertyNames", None)
    if "enum" in node or node.get("type") in ("integer", "number", "boolean"):
        notes = {key: node.pop(key) for key in ("title", "description", "default") if key in node}
        return notes | {"anyOf": [node, VARIABLE]}
    return node | {"type": ["string", "number", "boolean"]} if node.get("type") == "string" else node
