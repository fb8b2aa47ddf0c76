"""Chat completions and plain completions."""

from gateway.simulator.dialects.plain import CREATED, DONE, event
from gateway.simulator.settings import Json
from gateway.simulator.shapes.shape import Shape
from gateway.simulator.text import Token


class Chat(Shape):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _spoke = False
    _called = False
    _finished = False

    def whole(self) -> Json:
        answer = self.answer
        usage = self.dialect.usage(answer, len(answer.tokens))
        choices = self._choices(self._whole_choice(), answer.finish)
        return self._head(self.whole_object) | {"choices": choices, "usage": usage} | self.dialect.summary(answer)

    def opening(self) -> bytes:
        delta = self.dialect.opening_delta()
        return self._events({"delta": delta}, None, self.dialect.progress(self.answer, 0)) if delta else b""

    def piece(self, piece: Token, count: int) -> bytes:
        self._finished = self.dialect.text_in_finish_event and count == len(self.answer.tokens)
        finish = self.answer.finish if self._finished else None
        return self._events(self._streamed_choice(piece), finish, self.dialect.progress(self.answer, count))

    def closing(self) -> bytes:
        answer, summary = self.answer, self.dialect.summary(self.answer)
        wants_usage = answer.ask.stream_option("include_usage")
        events = b""
        if not self._finished:
            events += self._events(self._streamed_choice(None), answer.finish, {} if wants_usage else summary)
        if wants_usage:
            usage = self.dialect.usage(answer, len(answer.tokens))
            events += event(self._head(self.chunk_object) | {"choices": [], "usage": usage} | summary)
        return events + DONE

    def crash(self, message: str) -> bytes:
        return self.dialect.crash(self.answer, message)

    def _whole_choice(self) -> Json:
        answer = self.answer
        message: Json = {"role": "assistant", "content": answer.echo + answer.text("content")}
        if reasoning := answer.text("reasoning"):
            message[self.dialect.reasoning_field] = reasoning
        if arguments := answer.text("tool"):
            message["tool_calls"] = [self._call(arguments)]
        if not answer.ask.body.get("logprobs"):
            return {"message": message}
        scores = [{"token": token.text, "logprob": -0.5, "top_logprobs": []} for token in answer.tokens]
        return {"message": message, "logprobs": {"content": scores}}

    def _streamed_choice(self, piece: Token | None) -> Json:
        first, self._spoke = not self._spoke, True
        return {"delta": self.dialect.dress(self._delta(piece) if piece else {}, first=first)}

    def _delta(self, piece: Token) -> Json:
        if piece.kind != "tool":
            return {"content" if piece.kind == "content" else self.dialect.reasoning_field: piece.text}
        call = {"function": {"arguments": piece.text}} if self._called else self._call(piece.text)
        self._called = True
        return {"tool_calls": [{"index": 0, **call}]}

    def _call(self, arguments: str) -> Json:
        return {"id": "call_0", "type": "function", "function": {"name": self.answer.ask.tool, "arguments": arguments}}

    def _head(self, kind: str) -> Json:
        names = {"id": self.answer.id, "object": kind, "created": CREATED, "model": self.answer.model}
        return names | {"system_fingerprint": self.dialect.fingerprint} | self.dialect.state.extra

    def _choices(self, choice: Json, finish: str | None) -> list[Json]:
        return [{"index": index, **choice, "finish_reason": finish} for index in range(self.answer.job.choices)]

    def _events(self, choice: Json, finish: str | None, fields: Json) -> bytes:
        head = self._head(self.chunk_object)
        return b"".join(event(head | {"choices": [each]} | fields) for each in self._choices(choice, finish))


class Completions(Chat):
    whole_object = chunk_object = "text_completion"

    def opening(self) -> bytes:
        return b""

    def _whole_choice(self) -> Json:
        return {"text": self.answer.text("content"), "logprobs": None}

    def _streamed_choice(self, piece: Token | None) -> Json:
        return {"text": piece.text if piece else "", "logprobs": None}
