"""One small adapter for each client API."""

from gateway.domain import Api
from gateway.protocols.adapter import Adapter
from gateway.protocols.chat import Chat
from gateway.protocols.completions import Completions
from gateway.protocols.messages import CountTokens, Messages
from gateway.protocols.responses import Responses
from gateway.protocols.scores import Embeddings, Rerank

ADAPTERS: dict[Api, type[Adapter]] = {
    adapter.api: adapter for adapter in (Chat, Completions, Embeddings, Rerank, Responses, Messages, CountTokens)
}
