"""How a prompt's beginnings are known without its text.

The text is cut into blocks, and each has a keyed hash of all the text up to its end, followed by that offset. So two
prompts' blocks are equal exactly as far as their texts are, and sorting them puts each beside its closest relatives.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from gateway.domain import Ending

BLOCK = 128  # bytes of text, about 32 tokens
MOST_BLOCKS = 16384  # 2 MiB of text, in 128 KiB; what follows counts as new
HASH, OFFSET = 4, 4  # bytes
SIZE = HASH + OFFSET
LAST_TURNS = 12  # pieces, at whose ends a conversation's earlier turn is looked for
ENDING, LAST_ENDINGS = 512, 32  # the bytes by which a piece is known wherever it stands, and for how many pieces


def chain(pieces: Sequence[bytes], secret: bytes) -> tuple[bytes, tuple[bytes, ...]]:
    """Returns the blocks, and those of them that end the last pieces. No block spans two pieces."""
    hasher = hashlib.blake2b(key=secret, digest_size=HASH)
    blocks: list[bytes] = []
    turns, offset = [], 0
    for piece in filter(None, pieces):
        for start in range(0, min(len(piece), (MOST_BLOCKS - len(blocks)) * BLOCK), BLOCK):
            hasher.update(text := piece[start : start + BLOCK])
            offset += len(text)
            blocks.append(hasher.digest() + offset.to_bytes(OFFSET))
        if len(blocks) == MOST_BLOCKS:
            break
        turns.append(blocks[-1])
    return b"".join(blocks), tuple(turns[-LAST_TURNS:])


def endings(pieces: Sequence[bytes], secret: bytes) -> tuple[Ending, ...]:
    long, end = [], 0
    for piece in pieces:
        end += len(piece)
        if len(piece) >= ENDING:
            long.append((piece, end))
    return tuple(Ending(_name(piece, secret), end - len(piece), end) for piece, end in long[-LAST_ENDINGS:])


def _name(piece: bytes, secret: bytes) -> bytes:
    return hashlib.blake2b(piece[-ENDING:] + len(piece).to_bytes(SIZE), key=secret, digest_size=SIZE).digest()


def from_names(names: Iterable[tuple[bytes, int]]) -> bytes:
    """The blocks of a prompt that has no text, from the name of each prefix and the offset at which it ends."""
    return b"".join(name[:HASH].ljust(HASH) + end.to_bytes(OFFSET) for name, end in names)


def common(one: bytes, other: bytes) -> bytes:
    """The blocks that both begin with."""
    if one[:SIZE] != other[:SIZE]:
        return b""
    starts = range(0, min(len(one), len(other)), SIZE)
    return one[: SIZE * bisect_left(starts, True, key=lambda at: one[at : at + SIZE] != other[at : at + SIZE])]


def length(blocks: bytes) -> int:
    """The bytes of text that they cover."""
    return int.from_bytes(blocks[-OFFSET:])


def within(blocks: bytes, offset: float) -> bytes:
    """Those that end by this offset."""
    ends = range(SIZE, len(blocks) + 1, SIZE)
    return blocks[: SIZE * bisect_left(ends, True, key=lambda at: int.from_bytes(blocks[at - OFFSET : at]) > offset)]


def landmarks(blocks: bytes) -> list[bytes]:
    """A few of them, at doubling depths, by which relatives can find each other in a dictionary. Deepest first."""
    ends = (SIZE << power for power in range((len(blocks) // SIZE).bit_length() - 1, 2, -1))
    return [blocks[end - SIZE : end] for end in ends]
