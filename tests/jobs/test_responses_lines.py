"""Batch clients validate each result against OpenAI's types, as they do not a live reply."""

import pytest
from openai.types.responses import Response

from tests.harness import DIALECTS, jobs

TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}


@pytest.mark.parametrize("dialect", DIALECTS[:3])
async def test_a_result_has_every_field_that_a_response_requires(dialect, engines, front):
    gateway = await front(await engines(dialect=dialect))
    asked = {"plain": {"tools": None}, "tools": {"tools": [TOOL], "parallel_tool_calls": False}}
    lines = [
        {"custom_id": name, "method": "POST", "url": "/v1/responses", "body": {"model": "chat", "input": "Hi"} | fields}
        for name, fields in asked.items()
    ]

    answers, _ = await jobs.results(gateway, await jobs.submit(gateway, lines, endpoint="/v1/responses"))

    plain, tools = (Response.model_validate(answers[name]["response"]["body"]) for name in asked)
    assert (plain.tools, plain.tool_choice, plain.usage.output_tokens) == ([], "auto", 16)
    assert ([tool.name for tool in tools.tools], tools.parallel_tool_calls) == (["weather"], False)
