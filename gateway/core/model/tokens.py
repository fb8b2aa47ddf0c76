"""How many tokens a prompt is on a lane."""

import math
import string
from collections.abc import Sequence
from itertools import accumulate, pairwise

from gateway.core.model import prefixes
from gateway.domain import Prompt

MEDIA_TOKENS = 768  # the allowance for an image or a clip, whatever its size in base64
TEMPLATE_TOKENS, MESSAGE_TOKENS = 16, 5
LEAST_COUNTED = 512  # bytes; a shorter prompt's count is not worth keeping
COUNTS_KEPT = 64  # prompts, for each lane
PLAUSIBLE = 1.5  # a count further from the guess than this factor may be of something else, and is not built on
MOST_OLD_THINKING = 0.05  # of a prompt whose count teaches the rates, since its template may have kept that thinking

_KINDS = bytes(
    ord("f" if byte > 127 else "a" if chr(byte) in string.ascii_lowercase else " " if byte == 32 else "s")
    for byte in range(256)
)


def measure(
    texts: Sequence[str], messages: int, media: int, secret: bytes, batch: bool = False, starts: Sequence[int] = ()
) -> Prompt:
    """`texts` are in template order, and `starts` has the index of each message's first. With `batch`, each is a prompt
    of its own."""
    pieces = [text.encode(errors="replace") for text in texts]
    data = b"".join(pieces)
    if batch:
        longest = max(map(len, pieces), default=0) / len(data) if data else 1
        return Prompt(*_cautious_count(data), 2 * len(pieces), len(data), b"", longest)
    allowance = MEDIA_TOKENS * media
    fixed = TEMPLATE_TOKENS + MESSAGE_TOKENS * messages + allowance
    blocks, turns = prefixes.chain(pieces, secret)
    offsets = list(accumulate(map(len, pieces), initial=0))
    beginnings = tuple(offsets[index] for index in starts)
    known_by = turns, prefixes.endings(pieces, secret), beginnings
    return Prompt(*_cautious_count(data, beginnings[1:]), fixed, len(data), blocks, 1, allowance, 0, *known_by)


def with_thinking(prompt: Prompt, recent: Sequence[str], old: Sequence[str]) -> Prompt:
    """Notes what a template may or may not render. `recent` was measured with the prompt, and `old` was not."""
    recent_bytes, old_bytes = ("".join(texts).encode(errors="replace") for texts in (recent, old))
    old_tokens = math.ceil(sum(_cautious_count(old_bytes)))
    return prompt._replace(unsure=prompt.unsure + len(recent_bytes), old_thinking=old_tokens)  # a token a byte at most


def _cautious_count(data: bytes, breaks: Sequence[int] = ()) -> tuple[float, int, int]:
    """Tokens for words, symbols and foreign bytes. `breaks` are the offsets between its messages.

    The weights are a little above what small vocabularies need, where a digit or a foreign byte is a whole token.
    """
    kinds = data.translate(_KINDS)
    words, all_symbols, all_foreign = 0.0, 0, 0
    # By message, or one of short words would hide the long words of another, and adding it would lower the count.
    for start, end in pairwise((0, *breaks, len(data))):
        message = kinds[start:end]
        letters, spaces, foreign = message.count(b"a"), message.count(b" "), message.count(b"f")
        symbols = len(message) - letters - spaces - foreign
        spaces -= round(1.7 * message.count(b"  "))  # indentation merges
        unbroken = max(letters - 5.5 * (spaces + symbols + bool(start)), 0)  # long words split into short pieces
        words += 0.8 * spaces + 0.16 * letters + 0.5 * unbroken
        all_symbols, all_foreign = all_symbols + symbols, all_foreign + foreign
    return words, all_symbols, all_foreign


class Tokenizer:
    """Corrects the cautious count for one lane, by kind of text, from the usage that the lane reports."""

    def __init__(self) -> None:
        self.rates = [0.9, 0.7, 0.5]  # actual tokens per cautious token: words, symbols, foreign
        self.seen = [0.0, 0.0, 0.0]  # prompts' worth of evidence for each
        self._counts: dict[bytes, tuple[Prompt, int]] = {}  # the lane's own, by the whole prompt's hash; oldest first
        self._last: tuple[Prompt, int] | None = None  # estimate, since each rule of an admission asks for it

    def estimate(self, prompt: Prompt) -> int:
        if self._last is None or self._last[0] is not prompt:
            self._last = prompt, self._estimate(prompt)
        return self._last[1]

    def _estimate(self, prompt: Prompt) -> int:
        """Of a conversation whose earlier turn the lane has counted, only what is new has to be guessed."""
        for digest in reversed(prompt.turns):
            if digest in self._counts:
                earlier, tokens = self._counts[digest]
                guess = self._guess(prompt)
                added = guess - self._guess(earlier)
                return tokens + added if added >= 0 else guess  # it has dropped media, which the hashes leave out
        return self._guess(prompt)

    def _guess(self, prompt: Prompt) -> int:
        words, symbols, foreign = self.rates
        return int(prompt.words * words + prompt.symbols * symbols + prompt.foreign * foreign) + prompt.fixed

    def at_most(self, prompt: Prompt) -> int:
        """For one context. Vocabularies differ fourfold on other scripts, so only there can evidence lower it."""
        words, symbols, foreign = (rate * 1.1 for rate in self.rates)
        foreign = max(foreign * 1.15, 0.3) if self.seen[2] >= 2 else 1
        tokens = prompt.words * max(words, 1) + prompt.symbols * max(symbols, 1) + prompt.foreign * foreign
        return math.ceil((tokens + prompt.fixed + prompt.old_thinking) * prompt.longest)

    def at_most_by_earlier_turn(self, prompt: Prompt) -> int | None:
        """Of a conversation whose earlier turn the lane has counted, only what is new needs caution."""
        for digest in reversed(prompt.turns):
            if digest in self._counts:
                earlier, tokens = self._counts[digest]
                added = self.at_most(prompt) - self.at_most(earlier)
                return tokens + added if added >= 0 else None
        return None

    def learn(self, prompt: Prompt, tokens: int) -> None:
        if not prompt.longest:  # the count may be of only a part
            return
        guess, self._last = self._guess(prompt), None
        if prompt.turns and prompt.length >= LEAST_COUNTED and guess / PLAUSIBLE <= tokens <= guess * PLAUSIBLE:
            self._counts[prompt.turns[-1]] = Prompt(*prompt[:4]), tokens
            if len(self._counts) > COUNTS_KEPT:
                del self._counts[next(iter(self._counts))]
        parts = [prompt[kind] * self.rates[kind] for kind in (0, 1, 2)]  # type: ignore[operator]
        total = sum(parts)
        if total < max(64, 2 * prompt.fixed) or tokens <= prompt.fixed:  # else the template would be what is learned
            return
        if prompt.old_thinking > total * MOST_OLD_THINKING:
            return
        error = min(max(math.log((tokens - prompt.fixed) / total), -1), 1)
        shares = [part / total for part in parts]
        spread = sum(share * share for share in shares)
        for kind, share in enumerate(shares):
            pace = max(1 / (1 + self.seen[kind]), 0.3)
            self.rates[kind] = min(max(self.rates[kind] * math.exp(pace * error * share / spread), 0.15), 4)
            self.seen[kind] += share
