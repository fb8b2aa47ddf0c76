"""The requests of a scenario. Each kind of traffic puts other promises to the test."""

from dataclasses import dataclass, replace
from itertools import count

KINDS = {"crowd": 3, "office": 4, "flood": 1, "burst": 1}  # with their weights
ROUTES = ("one", "two")
APIS = {"chat": 10, "messages": 2, "responses": 2, "completions": 2, "embeddings": 1}  # with their weights
PRIORITIES = ("low", "normal", "high")
FLOORS = (0, 0, 5, 10, 20)
LONG_REPLIES = (300, 300, 600, 1500)


@dataclass(frozen=True)
class Request:
    number: int
    at: float  # seconds from the start, or from the end of the request that it follows
    route: str
    key: str = "people"
    api: str = "chat"
    stream: bool = True
    priority: str | None = None
    floor: float | None = None
    start_within: float | None = None
    prompt_words: int = 5  # its own, after any that it shares
    tokens: int = 8
    limited: bool = False  # it gives a token limit even where its API needs none
    special: str | None = None  # a field with which an answer cannot be resumed
    pause: str = "auto"
    patience: float | None = None  # seconds after which its client leaves
    follows: int | None = None  # the request whose end it waits for
    topic: int | None = None  # requests on one topic begin with the same words
    topic_words: int = 0
    turns: tuple[tuple[int, int], ...] = ()  # the words and the answer's tokens of each earlier turn
    replica: int = 0  # modulo the number of replicas

    @property
    def rank(self):
        """Its priority as a number, once its key has capped it."""
        return PRIORITIES.index("low" if self.key == "batch" else self.priority or "normal")

    @property
    def prompt_tokens(self):
        """No fewer than an engine counts."""
        earlier = sum(words + tokens + 20 for words, tokens in self.turns)
        return self.topic_words + earlier + self.prompt_words + 40

    def __str__(self):
        plain = Request(None, None, None)
        return " ".join(f"{name}={value}" for name, value in vars(self).items() if value != getattr(plain, name))


class Traffic:
    def __init__(self, dice, pace, size):
        self.seconds = 0  # over which its requests arrive
        self._dice, self._pace, self._size = dice, pace, size
        self._requests = []
        self._topics = count()

    def draw(self, kind, streams):
        """`streams` is how many the whole fleet can run at once."""
        getattr(self, f"_{kind}")(streams)
        return self._requests[: self._size]

    # The kinds

    def _crowd(self, streams):
        """Anything at all, in bursts."""
        dice = self._dice
        self.seconds = self._size * dice.choice([0.4, 1, 2]) / self._pace
        bursts = [self._moment() for _ in range(dice.randint(2, 12))]
        self._batch_job(self._moment(), tokens=dice.choice(LONG_REPLIES))
        self._questions(dice.choice(bursts))
        while len(self._requests) < self._size:
            self._anything(dice.choice(bursts) + dice.choice([0, dice.expovariate(1)]))

    def _office(self, streams):
        """People with floors and start targets, who come one by one to lanes that have batch work."""
        dice = self._dice
        self.seconds = self._size * dice.choice([4, 8]) / self._pace
        self._batch_job(self._moment(), tokens=dice.choice(LONG_REPLIES))
        while len(self._requests) < self._size:
            at = self._moment()
            match dice.choices(["batch", "person", "conversation", "questions"], [5, 2, 1, 0.5])[0]:
                case "batch":
                    route = dice.choice(ROUTES)
                    for _ in range(dice.randint(1, min(streams, 4))):
                        self._batch_job(at, route=route, tokens=dice.choice([32, 64, 150]))
                    for _ in range(dice.randint(1, 2)):
                        at += dice.uniform(0.2, 4) / self._pace
                        self._person(at, route=route)
                case "person":
                    self._person(at)
                case "conversation":
                    self._conversation(at)
                case "questions":
                    self._questions(at)

    def _flood(self, streams):
        """More clients of a high priority than there are slots, each asking again at once, and a few jobs behind."""
        dice, route = self._dice, self._dice.choice(ROUTES)
        self.seconds = self._size
        for _ in range(4):
            self._add(1, route=route, key="batch", tokens=dice.choice([40, 80]), stream=dice.random() < 0.5)
        latest = [None] * (streams + 1)
        priority = dice.choice(["normal", "high"])
        while len(self._requests) < self._size:
            latest.append(
                self._add(0, route=route, priority=priority, floor=0, tokens=48, follows=latest.pop(0)).number
            )

    def _burst(self, streams):
        """All at the same moment, on one route."""
        dice, route = self._dice, self._dice.choice(ROUTES)
        self.seconds = 5
        keys = dice.choice([["people"], ["people", "others"], ["people", "others", "limited", "batch"]])
        for _ in range(self._size):
            self._add(1, route=route, key=dice.choice(keys), tokens=dice.choice([4, 20]))

    # Their parts

    def _anything(self, at):
        dice = self._dice
        (api,) = dice.choices(list(APIS), list(APIS.values()))
        self._add(
            at,
            api=api,
            stream=api != "embeddings" and dice.random() < 0.8,
            key=dice.choice(["people", "people", "others", "limited", "batch"]),
            priority=dice.choice([None, *PRIORITIES]),
            floor=dice.choice(FLOORS) * self._pace if dice.random() < 0.2 else None,
            prompt_words=dice.choice([5, 5, 50, 300, 1200]),
            tokens=dice.choice([1, 4, 8, 20, 32, 64]),
            special=dice.choice(["schema", "seed"]) if api == "chat" and dice.random() < 0.15 else None,
            patience=dice.expovariate(self._pace) if dice.random() < 0.15 else None,
            start_within=dice.choice([None, None, 1, 5]),
            pause=dice.choice(["auto", "auto", "auto", "never"]),
        )

    def _batch_job(self, at, **fields):
        dice = self._dice
        stream, special = dice.choice([(True, None), (True, None), (False, None), (False, "schema"), (True, "schema")])
        words = dice.choice([50, 300, 300, 3000])
        return self._add(at, key="batch", stream=stream, special=special, prompt_words=words, **fields)

    def _person(self, at, **fields):
        dice = self._dice
        usual = {
            "priority": dice.choice([None, None, "high"]),
            "start_within": round(dice.choice([1, 2, 3, 6]) / self._pace + 0.5, 1),
            "prompt_words": dice.choice([5, 50, 300, 1200]),
            "tokens": dice.choices([8, 20, 32, 200], [5, 8, 5, 1])[0],
            "limited": dice.random() < 0.3,
        }
        return self._add(at, **usual | fields)

    def _conversation(self, at):
        dice = self._dice
        turn = self._person(at, topic=next(self._topics), topic_words=dice.choice([100, 1000]), prompt_words=20)
        for _ in range(dice.randint(1, 4)):
            turns = (*turn.turns, (turn.prompt_words, turn.tokens))
            turn = self._again(turn, at=dice.uniform(0, 3) / self._pace, follows=turn.number, turns=turns, tokens=20)

    def _questions(self, at):
        """Several on one document, at about the same time."""
        dice = self._dice
        terms = dice.choice([{}, {"key": "batch", "start_within": None}])
        document = {"topic": next(self._topics), "topic_words": dice.choice([1000, 3000])}
        first = self._person(at, prompt_words=10, tokens=20, **document, **terms)
        for _ in range(dice.randint(1, 4)):
            self._again(first, at=at + dice.choice([0, dice.uniform(0, 5) / self._pace]))

    def _moment(self):
        return self._dice.uniform(0, self.seconds)

    def _add(self, at, **fields):
        return self._again(Request(0, at, **{"route": self._dice.choice(ROUTES)} | fields))

    def _again(self, request, **changes):
        self._requests.append(replace(request, number=len(self._requests), replica=self._dice.randrange(2), **changes))
        return self._requests[-1]
