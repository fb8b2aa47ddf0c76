"""One small adapter for each client API."""

from gateway.domain import Api
from gateway.relay.apis.adapter import Adapter
from gateway.relay.apis.chat import Chat
from gateway.relay.apis.completions import Completions
from gateway.relay.apis.messages import CountTokens, Messages
from gateway.relay.apis.responses import Responses
from gateway.relay.apis.scores import Embeddings, Rerank

ADAPTERS: dict[Api, type[Adapter]] = {
    adapter.api: adapter for adapter in (Chat, Completions, Embeddings, Rerank, Responses, Messages, CountTokens)
}
