"""The secret that keys the hashes of prompts, and how replicas come to share it without showing it to Redis.

Each replica publishes an offer: a public key, and the age of its secret. One that has an older secret seals it to that
key (HPKE, RFC 9180) in its own offer, so all end with the oldest. This defeats a reader of Redis, and not a writer.
"""

import hmac
import secrets
import time
from base64 import b64decode, b64encode
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from gateway.cluster import wire
from gateway.domain import CacheChange

SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
NONCE = 12  # bytes; also the salt of each message's own key, so that a secret can be used for years


@dataclass(slots=True)
class Secret:
    value: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    made_at: float = field(default_factory=time.time)  # only orders secrets, so clocks need not agree


PROMPT_SECRET = Secret()  # this process's; changed in place when a replica hands over an older one


class Keyring:
    def __init__(self, replica: str, secret: Secret) -> None:
        self._replica = replica
        self._secret = secret
        self._private_key = X25519PrivateKey.generate()
        self._public_key = self._private_key.public_key().public_bytes_raw()
        self._sealed: dict[str, bytes] = {}  # the secret, for each replica that has a younger one
        self._younger: dict[str, bytes] = {}  # those replicas' public keys

    def offer(self) -> str:
        return wire.write_offer(wire.Offer(self._public_key, self._secret.made_at, self._sealed))

    def hear(self, replica: str, value: str) -> None:
        """Another replica's offer, or "" once it has gone. Raises ValueError for one that cannot be read."""
        offer = wire.read_offer(value) if value else None
        if offer and offer.made_at > self._secret.made_at:
            if replica not in self._sealed:
                self._seal_for(replica, offer.public_key)
            return
        self._sealed.pop(replica, None)
        self._younger.pop(replica, None)
        if offer and offer.made_at < self._secret.made_at and self._replica in offer.sealed:
            self._adopt(offer)

    def seal(self, changes: list[CacheChange]) -> str:
        """Even keyed hashes are hidden, or a reader of Redis could send a guess as a client and compare the two."""
        nonce = secrets.token_bytes(NONCE)
        return b64encode(nonce + self._cipher(nonce).encrypt(nonce, wire.write_cache_changes(changes), None)).decode()

    def open(self, value: str) -> list[CacheChange]:
        """Nothing, if the sender had another secret: its hashes would match none here."""
        data = b64decode(value)
        nonce, sealed = data[:NONCE], data[NONCE:]
        try:
            return wire.read_cache_changes(self._cipher(nonce).decrypt(nonce, sealed, None))
        except InvalidTag:
            return []

    def _adopt(self, offer: wire.Offer) -> None:
        try:
            self._secret.value = SUITE.decrypt(offer.sealed[self._replica], self._private_key)
        except InvalidTag:
            raise ValueError("the secret was sealed to another key") from None
        self._secret.made_at = offer.made_at
        for replica, public_key in list(self._younger.items()):
            self._seal_for(replica, public_key)

    def _seal_for(self, replica: str, public_key: bytes) -> None:
        self._sealed[replica] = SUITE.encrypt(self._secret.value, X25519PublicKey.from_public_bytes(public_key))
        self._younger[replica] = public_key

    def _cipher(self, nonce: bytes) -> ChaCha20Poly1305:
        return ChaCha20Poly1305(hmac.digest(self._secret.value, b"cache changes " + nonce, "sha256"))
