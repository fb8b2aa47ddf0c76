"""An engine that answers each prompt with itself, so that a result shows which line it belongs to."""

from collections import Counter

from gateway.simulator import Fault
from tests.harness import jobs, until

SLOTS = 4


def prompt_of(body):
    return body["messages"][0]["content"]


def start(engines, **settings):
    return engines(slots=SLOTS, answer=prompt_of, **settings)


def lines(count, prompt="Question"):
    return jobs.lines(count, prompt, max_tokens=50)


def asked(engine):
    """How often it has been sent each prompt."""
    return Counter(prompt_of(each.body) for each in engine.requests if "messages" in each.body)


class Hold:
    """Lets an engine answer `after` more requests, and holds the later ones, so that a job cannot outrun its test."""

    def __init__(self, engine, after):
        self._engine, self._left, self._fault = engine, after, Fault("pause")
        engine.answer = self._answer

    def _answer(self, body):
        self._left -= 1
        if self._left == -1:
            self._engine.fault = self._fault
        return prompt_of(body)

    async def reached(self, timeout=30):
        """Wait until a request is held."""
        await until(lambda: self._left < 0, timeout=timeout)

    def release(self):
        self._engine.answer, self._engine.fault = prompt_of, None
        self._fault.release()


def assert_echoed(answers, lines):
    """Just these lines have an answer, and each has its own."""
    texts = {name: each["response"]["body"]["choices"][0]["message"]["content"] for name, each in answers.items()}
    assert texts == {line["custom_id"]: prompt_of(line["body"]) for line in lines}


async def assert_completes(client, job, lines, headers=None):
    """Wait for the job's end. Each line is answered once, and counted once."""
    answers, failures = await jobs.results(client, job, headers)
    assert failures == {}
    assert_echoed(answers, lines)
    job = await jobs.ended(client, job, headers)
    tokens = sum(each["response"]["body"]["usage"]["completion_tokens"] for each in answers.values())
    assert (job["status"], job["usage"]["output_tokens"]) == ("completed", tokens)
