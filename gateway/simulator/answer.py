"""What the simulated model says."""

from dataclasses import dataclass

from gateway.simulator.ask import Ask
from gateway.simulator.batch import Job
from gateway.simulator.settings import Settings
from gateway.simulator.text import TOOL_ARGUMENTS, Token, Turn, split_words, words


@dataclass
class Answer:
    """A reply, decided in full before its first token is due."""

    ask: Ask
    id: str
    model: str
    tokens: list[Token]
    finish: str | None
    job: Job
    echo: str = ""
    """Text of the prompt that a whole reply repeats."""

    def text(self, kind: str) -> str:
        return "".join(token.text for token in self.tokens if token.kind == kind)


def compose(settings: Settings, ask: Ask, said: Turn, limit: int | None, room: int | None) -> tuple[list[Token], str]:
    """The tokens that follow what was already `said`, and the finish reason.

    `limit` is the request's own, and `room` what is left of the context.
    """
    spoken = len(said.text.split())
    thoughts = [] if spoken else split_words(words(ask.marker("reasoning") or 0, "r"))[len(said.reasoning.split()) :]
    tokens = [Token("reasoning", text) for text in thoughts]
    if ask.tool:
        tokens += [Token("tool", text) for text in split_words(TOOL_ARGUMENTS)]
    else:
        tokens += [Token("content", text) for text in split_words(_content(settings, ask, spoken, limit))[spoken:]]
    cap = min((bound for bound in (limit, room) if bound is not None), default=len(tokens))
    if len(tokens) > cap:
        return tokens[:cap], "length"
    return tokens, "tool_calls" if ask.tool else "stop"


def _content(settings: Settings, ask: Ask, spoken: int, limit: int | None) -> str:
    if settings.answer is not None:
        return settings.answer if isinstance(settings.answer, str) else settings.answer(ask.body)
    if (length := ask.marker("tokens")) is not None:
        return words(length)
    # One word more than the limit allows, so that the limit is what ends the answer.
    return words(settings.length if limit is None else spoken + min(limit, 10 * settings.context) + 1)
