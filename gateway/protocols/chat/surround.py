"""What a route of steps adds to the answer of its last one."""

from typing import Any, NamedTuple

from gateway.domain import Usage
from gateway.protocols.chunks import Fields, read_usage
from gateway.protocols.fields import field


class Surround(NamedTuple):
    before: str = ""
    after: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cut_short: bool = False  # an earlier step ran into the token limit

    def add_to_reply(self, reply: Fields) -> None:
        self.add_to_usage(reply)
        reply["choices"] = choices = field(reply, "choices")
        message = choices[0]["message"]
        if self.before or self.after:
            message["content"] = self.before + (message.get("content") or "") + self.after
        if self.cut_short:
            choices[0]["finish_reason"] = "length"

    def add_to_finish(self, event: Fields) -> None:
        choice = field(event, "choices")[0]
        written = choice["delta"] = choice.get("delta") or {}
        if self.after:
            written["content"] = (written.get("content") or "") + self.after
        if self.cut_short:
            choice["finish_reason"] = "length"
        event["choices"] = [choice]

    def add_to_usage(self, fields: Fields) -> None:
        if own := read_usage(fields.get("usage")):
            prompt, completion = (own.prompt or 0) + self.prompt_tokens, (own.completion or 0) + self.completion_tokens
            fields["usage"] = field(fields, "usage") | usage_fields(Usage(prompt, completion))


def usage_fields(usage: Usage) -> dict[str, Any]:
    prompt, completion = usage.prompt or 0, usage.completion or 0
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
