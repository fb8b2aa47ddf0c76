"""The client APIs. Nothing here does I/O.

Each API has a `Request`, which reads what the client asked; a `Reader`, which turns a lane's stream into `Delta`s; and
a `Writer`, which turns those into the client's stream.
"""

from gateway.domain import Api
from gateway.protocols.chat.request import Chat
from gateway.protocols.completions.request import Completions
from gateway.protocols.infill import Infill
from gateway.protocols.messages.request import CountTokens, Messages
from gateway.protocols.request import Request
from gateway.protocols.responses.request import Responses
from gateway.protocols.scores import Embeddings, Rerank
from gateway.protocols.speech.requests import Speech, Transcription, Translation

PROTOCOLS: dict[Api, type[Request]] = {
    protocol.api: protocol
    for protocol in (
        Chat, Completions, Embeddings, Rerank, Responses, Messages, CountTokens, Infill, Transcription, Translation,
        Speech,
    )
}  # fmt: skip
