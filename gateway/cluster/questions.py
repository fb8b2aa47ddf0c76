"""Questions to all other replicas. One goes out on a channel, and its answers come back in a list of its own."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from redis.asyncio import Redis
from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from gateway.cluster.link import TROUBLE, database_of
from gateway.cluster.names import Names
from gateway.cluster.rights import RightsWarning

PATIENCE = 2  # seconds for all answers
ANSWER_LIFE = 10  # seconds after which Redis drops answers that nobody took
RETRY = 0.25  # seconds between attempts to subscribe

Answerer = Callable[[str], Awaitable[bytes | None]]  # None if it cannot say


class Answers(NamedTuple):
    given: list[str]
    complete: bool  # every replica that listens has answered


class Questions:
    def __init__(self, client: Redis, names: Names, replica: str) -> None:
        self._client = client
        self._names = names
        self._replica = replica
        self._channel = names.questions_channel(database_of(client))
        self._listening = False
        self._rights = RightsWarning("ask or answer other replicas")

    async def ask(self, question: bytes) -> Answers:
        name, answers, expected = f"{self._replica}.{secrets.token_hex(6)}", list[str](), None
        with suppress(*TROUBLE), self._rights.watching():
            async with asyncio.timeout(PATIENCE):
                expected = await self._client.publish(self._channel, f"{name} {question.decode()}") - self._listening
                while len(answers) < expected:
                    if popped := await self._client.blpop([self._names.answers(name)], PATIENCE):
                        answers.append(str(popped[1]))
        given = [answer for answer in answers if answer]
        return Answers(given, len(given) == expected)

    async def answer(self, answerer: Answerer) -> None:
        """Until cancelled. The ledger reports any trouble with Redis."""
        retrying = AsyncRetrying(retry=retry_if_exception_type(Exception), wait=wait_fixed(RETRY))
        await retrying(self._listen, answerer)

    async def _listen(self, answerer: Answerer) -> None:
        try:
            async with self._client.pubsub() as subscription, asyncio.TaskGroup() as replies:
                with self._rights.watching():
                    await subscription.subscribe(self._channel)
                    async for message in subscription.listen():
                        self._listening = True
                        name, _, question = str(message["data"]).partition(" ")
                        if message["type"] == "message" and not name.startswith(self._replica):
                            replies.create_task(self._reply(name, question, answerer))
        finally:
            self._listening = False
        raise ConnectionError("its subscription has ended")

    async def _reply(self, name: str, question: str, answerer: Answerer) -> None:
        with suppress(*TROUBLE), self._rights.watching():
            async with asyncio.timeout(PATIENCE), self._client.pipeline() as both:
                both.rpush(self._names.answers(name), await answerer(question) or "")
                both.expire(self._names.answers(name), ANSWER_LIFE)
                await both.execute()
