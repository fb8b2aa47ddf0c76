"""/v1/chat/completions. Lanes stream even to a client that does not, and a broken stream can be continued."""

import secrets
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from gateway.domain import Api, Usage
from gateway.engines.openai import Body, Engine, field
from gateway.protocols.adapter import encode
from gateway.protocols.chunks import NULL, Choice, Fields, read_choices
from gateway.protocols.completions import Completions, Sampling
from gateway.protocols.fields import Conversation, read
from gateway.protocols.seam import Seam
from gateway.protocols.sse import frame
from gateway.protocols.transcript import Assembly, Transcript

# A lane that continued under one of these would start its grammar again, in the middle of the text.
CONSTRAINTS = ("grammar", "json_schema", "structured_outputs", "guided_json", "guided_regex", "guided_choice",
               "guided_grammar", "echo", "logprobs")  # fmt: skip


class _Request(Sampling):
    messages: Conversation
    tools: list[Raw] | None = None
    response_format: Any = None


class Surround(NamedTuple):
    """What a route of steps adds to the answer of its last one."""

    before: str = ""
    after: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cut_short: bool = False  # an earlier step ran into the token limit


class Chat(Completions):
    api = Api.CHAT
    surround: Surround | None = None
    seam: Seam | None = None  # set while another lane's answer is continued
    uncounted: str | None = None  # the text so far, if only its events have been counted

    def _read(self, data: bytes) -> None:
        self._request = request = read(data, _Request)
        self.messages = request.messages
        self.text.add_tools(request.tools)
        self.text.add_messages(request.messages)
        self._take_sampling(request)
        self._stamp: Fields = {}  # the id and time that every event gets
        self._transcript = Transcript()
        self._spent = 0  # tokens written by lanes that broke off
        self._first_prompt: int | None = None
        self._role_sent = False
        self._progress_sent = False  # so the client has the stamp, though no token yet

    def prepare(self, engine: Engine, model: str) -> Body:
        body = super().prepare(engine, model)
        prefilled = self.messages[-1].role == "assistant"
        if not self.stream and self.choices == 1 and engine.can_assemble(body, prefilled):
            self._ask_for_stream(body)
        if self.streamed and self.choices == 1:
            engine.ask_running_count(body)
        if not self.committed:
            if not self._progress_sent:
                self._stamp = {} if engine.unique_ids else {"id": f"chatcmpl-{secrets.token_hex(12)}"}
            self._transcript, self._assembly, self._role_sent = Transcript(), Assembly(), False
        else:
            self._ask_to_continue(body)
        return body

    def why_not_continued(self) -> str | None:
        response_format = asked.get("type") if isinstance(asked := self._request.response_format, dict) else asked
        if self.choices > 1:
            return "it has several choices"
        if not self._transcript.plain or field(self.body, "tool_choice") not in (None, "auto", "none"):
            return "it is a tool call"
        if response_format not in (None, "text") or any(field(self.body, name) for name in CONSTRAINTS):
            return "its format is constrained"
        return "the request ends with an assistant message" if self.messages[-1].role == "assistant" else None

    def break_off(self, tokens: int, exact: bool) -> None:
        """The lane failed after writing so many tokens. Those in a held finish event were never sent."""
        lost = sum(choice.has_token for _, choices in self._tail for choice in choices)
        self._first_prompt = self._first_prompt or (None if self._spent else self.usage.prompt)
        self._spent += max(tokens - lost, 0)
        self.uncounted = None if exact else "".join([*self._transcript.reasoning, *self._transcript.content])
        self.seam = Seam(self._transcript)
        self.begin(streamed=True)

    def recount(self, tokens: int) -> None:
        """Text tokenizes a little differently from how it was written, so events stand unless they held several."""
        self._spent, self.uncounted = tokens if tokens > 1.3 * self._spent + 2 else self._spent, None

    @property
    def tokens_left(self) -> int | None:
        return None if self.max_tokens is None else self.max_tokens - self._spent

    def end_if_spent(self, prompt_tokens: int) -> bytes | None:
        """The stream's end, if the lanes that broke off have left no token to write."""
        if self.tokens_left is None or self.tokens_left > 0:
            return None
        self.cut(Usage(prompt_tokens, 0))
        return self.end()

    def cut(self, usage: Usage) -> None:
        """Finishes the answer here, as a lane does at a limit."""
        event = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]}
        counts = {"prompt_tokens": usage.prompt or 0, "completion_tokens": usage.completion or 0}
        counts["total_tokens"] = sum(counts.values())
        self.take(b"", encode(event))
        self.take(b"", encode(event | {"choices": [], "usage": counts}))

    def content(self, last: bytes) -> str:
        """The text of the answer that ended with `last`."""
        if self.stream:
            return "".join(self._transcript.content)
        return str((msgspec.json.decode(last)["choices"][0].get("message") or {}).get("content") or "")

    def replay(self, reply: dict[str, Any]) -> bytes:
        """A whole reply that the gateway has made, in the form that the client asked for."""
        self.surround = None
        if not self.stream:
            return encode(reply)
        choice = reply["choices"][0]
        event = {"id": reply.get("id"), "object": "chat.completion.chunk", "created": reply.get("created")}
        delta = choice["message"]
        for index, call in enumerate(delta.get("tool_calls") or ()):
            call["index"] = index
        events: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
            {"choices": [], "usage": reply["usage"]},
        ]
        return b"".join(self.take(b"", encode(event | rest)) for rest in events) + self.end()

    def _ask_to_continue(self, body: Body) -> None:
        self.seam = Seam(self._transcript)
        if self.seam.prefix:
            earlier = msgspec.json.decode(self.body["messages"], type=list[Raw])
            body["messages"] = Raw(encode([*earlier, self.seam.message]))
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if self.max_tokens is not None:
            body |= {name: self.tokens_left for name in self.limit_fields if name in body or name == "max_tokens"}

    def _forward(self, event: Fields, choices: list[Choice], token: bool) -> bytes:
        if len(self._stamp) < 2:
            self._stamp = {name: event[name] for name in ("id", "created") if name in event} | self._stamp
        event |= self._stamp
        event["model"] = self.model
        if not self.stream:
            self._assembly.add(event)
            return b""
        if "prompt_progress" in event and not (token or self.committed):
            self._progress_sent = True
            return frame(encode(event))
        if self.seam:
            if not token:
                return b""
            self.seam.join(event)
            choices = read_choices(event)
        if self.choices == 1 and choices and (delta := choices[0].delta):
            self._transcript.add(delta)
            if delta.role:
                if self._role_sent:  # Ollama repeats it, and stream helpers would join the copies
                    event["choices"] = Raw(bytes(event["choices"]).replace(b'"role":"assistant",', b"", 1))
                self._role_sent = True
        if self.surround:
            return self._pass(self._surrounded(event, choices, token), token)
        return self._pass(frame(encode(event)), token)

    def _surrounded(self, event: Fields, choices: list[Choice], token: bool) -> bytes:
        assert self.surround
        before = self.surround.before if token and not self.committed else ""
        lead = event | {"choices": [{"index": 0, "delta": {"content": before}, "finish_reason": None}]}
        lead.pop("usage", None)
        if choices and choices[0].finish_reason:
            choice = field(event, "choices")[0]
            delta = choice["delta"] = choice.get("delta") or {}
            if self.surround.after:
                delta["content"] = (delta.get("content") or "") + self.surround.after
            event["choices"] = [choice | ({"finish_reason": "length"} if self.surround.cut_short else {})]
        return (frame(encode(lead)) if before else b"") + frame(encode(event))

    def end(self) -> bytes:
        if self.stream and (self._spent or self.surround):
            for event, _ in self._tail:
                self._total_usage(event)
        rest = super().end()
        return rest if self.stream else encode(self._renamed(self._assembly.reply()))

    def _renamed(self, fields: Fields) -> Fields:
        if self.surround:
            self._total_usage(fields)
            fields["choices"] = choices = field(fields, "choices")
            message = choices[0]["message"]
            if self.surround.before or self.surround.after:
                message["content"] = self.surround.before + (message.get("content") or "") + self.surround.after
            if self.surround.cut_short:
                choices[0]["finish_reason"] = "length"
        return super()._renamed(fields | self._stamp)

    def _total_usage(self, event: Fields) -> None:
        """The last lane counted the text that it continued as prompt."""
        if event.get("usage", NULL) == NULL or not isinstance(usage := field(event, "usage"), dict):
            return
        earlier = self.surround or Surround()
        prompt = self._first_prompt or max((usage.get("prompt_tokens") or 0) - self._spent, 0)
        if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)
        prompt += earlier.prompt_tokens
        completion = (usage.get("completion_tokens") or 0) + self._spent + earlier.completion_tokens
        totals = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        event["usage"] = Raw(encode(usage | totals))
