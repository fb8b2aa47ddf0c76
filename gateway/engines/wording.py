"""How each engine words its errors.

An error can repeat what the client sent. So a wording that affects other requests (the lane is loading, busy, or out of
its pool) counts only at the start of a message with a 5xx status. The rest are looked for in `own_words`.
Only a wording that concerns a single request is looked for inside a proxy's wrapping (`unwrapped`).
"""

import re
from dataclasses import dataclass


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


NEVER = _any_of("(?!)")
LOADING_MODEL = _any_of("loading model")


@dataclass(frozen=True)
class Wording:
    """How an engine's messages with a 5xx status begin."""

    busy: re.Pattern[str]
    loading: re.Pattern[str] = LOADING_MODEL
    pool: re.Pattern[str] = NEVER
    bad_request: re.Pattern[str] = NEVER  # the client's mistake, despite the status


LLAMA_CPP = Wording(
    busy=_any_of("no slot available"),
    pool=_any_of(r"context size has been exceeded\.?$"),
    bad_request=_any_of(
        "cannot use both json_schema and grammar",
        "failed to (download image|load image or audio file)",
        "invalid base64 value",
    ),
)
OLLAMA = Wording(
    busy=_any_of("server busy"),
    bad_request=_any_of(
        r'option "\w+" must be of',
        "invalid JSON schema in format",
        r"template: :\d+: ",  # it does not parse, so it is the request's: a model's own was parsed when that was made
        "failed to create new sequence: no input provided",
    ),
)
VLLM = Wording(busy=_any_of("the engine is currently busy"))
# A plain server may be a proxy in front of any of them.
ANY_SERVER = Wording(
    busy=_any_of(
        *(engine.busy.pattern for engine in (LLAMA_CPP, OLLAMA, VLLM)),
        "the request queue is full",  # SGLang
        "(the )?(server|model) is (busy|overloaded)",  # koboldcpp, TGI
    ),
    loading=_any_of(r"([\w./-]+ ){0,5}loading\b"),
    pool=LLAMA_CPP.pool,
    bad_request=_any_of(
        LLAMA_CPP.bad_request.pattern,
        "failed to read (audio data|WAV file)$|FFmpeg conversion failed",  # whisper.cpp, up to 1.8 under a 200
    ),
)

# These concern only the request that met them, so they are accepted from any server: forks and proxies mix them.
TOO_LONG_CODES = ("exceed_context_size_error", "context_length_exceeded")
TOO_LONG = _any_of(
    "maximum context length",  # vLLM, SGLang, OpenAI
    r"(exceed(s|ed|ing)?|(longer|larger|greater) than) [\w' ]{0,30}"
    r"(context|max_seq_len|maximum (model|allowed|allowed input) length)",
    r"(prompt|input) (is )?too long|tokens, too large for model",
    r"context (length|window|limit) (is |was )?exceeded|context window exceeds",
    r"loaded with (a )?context length of only|when context (the )?overflows|n_keep.*>= n_ctx",  # LM Studio
    r"tokens \+ \S+ must be <=|must have less than \d+ tokens",  # TGI
    r"requires \d+ pages \(only \d+ available",  # TabbyAPI
)
# How a 4xx begins when the prompt has left no room for an answer.
NO_ROOM = _any_of(
    LLAMA_CPP.pool.pattern,
    # vLLM's default limit is the context less the prompt. But -1 is how a client asks llama.cpp for no limit.
    r"max_tokens must be at least 1, got -(?!1\b)\d+",
)
# What another lane may be able to do, each with the gateway's own words for it.
CANNOT = {
    "cannot take so long an input; increase the physical batch size (`-ub`)": _any_of(
        "too large to process.*physical batch size"
    ),
    "does not serve this request's media": _any_of(
        "(image|audio|video) input is not supported",
        "is not a (multimodal|vision) model",
        r"does not support (image|vision|audio|video|multimodal)",
        r"at most \d+ \w+\(s\) may be provided",
        "missing data required for image input",
        "^multimodal data provided, but model does not support",
        "^this model only supports one image",  # Ollama
    ),
    "does not serve tools": _any_of(
        "requires --(enable-auto-tool-choice|tool-call-parser|jinja)", "does not support (tool|function)"
    ),
    "does not serve thinking": _any_of("does not support (thinking|reasoning)"),
    "does not serve this API": _any_of(
        r"(does not|doesn't) support (the )?(chat|completion|generate|insert|embedding|rerank|score|responses)",
        "^unexpected endpoint or method",  # LM Studio
    ),
    "has too few slots for so many choices": _any_of("^n_cmpl cannot be greater than the number of slots"),
    "does not have the model loaded": _any_of(
        r"^model (\S+ )?(is not loaded|(is )?unloaded)", "^no models? (is |are )?(currently )?loaded"
    ),
}
# A sound field that this lane's engine, version or set-up does not take. These are looked for in a 4xx's own words.
NOT_SET_UP = _any_of(
    r"(?<!\S)--[a-z]+-[a-z]",  # it names the flag that the server lacks, or has
    "not (yet|currently) support",
    "not supported with speculative decoding|speculative decoding does not support",  # vLLM, SGLang
    "does not support matryoshka",  # `dimensions`
    r"logprobs of \d+, which is greater than max allowed",  # vLLM's --max-logprobs
    "^structured outputs requires a tokenizer",
)
# How such a refusal begins, where its status may be 500 or its telling part is quoted.
REFUSED_FIELD = _any_of(
    "unsupported param: (best_of|suffix)$|only no echo is supported|logprobs is not supported with tools",  # llama.cpp
    "you must set `--|cannot load local files without|vLLM V1 does not support",
    r"got priority -?\d+ but priority scheduling is not enabled",
    r"\[\{'type': 'extra_forbidden'",  # an old vLLM, of a field that is newer than it
    r"top_k must be -1 \(disable\),? or at least 1, got 0\b",  # SGLang and old vLLM; to the others 0 is off
    "grammar-based generation .{0,60}is not supported",  # SGLang
    "invalid image source type: url|invalid reasoning value: .(none|minimal|xhigh|max)\\b",  # Ollama
)
NO_MODEL = _any_of(r"(the )?model (\S+ )?(was )?(not found|does not exist)")
NO_PATH = _any_of(r"(404 page |file )?not found\s*$", r"file not found \(/\S*\)$")

_QUOTED = re.compile(r"""(?<!\w)(["'`]).*?\1(?!\w)""")
_ECHO_FOLLOWS = _any_of(
    r"[{\[\n]", r"\(parameter=", r"\bgot\b", r"\b(invalid|unknown|unsupported|unexpected|unrecognized|parse)\b[^:]*:"
)
_LABELS = _any_of(r"(\[\w+\]:?\s*|(invalid|bad)[ _]request([ _]error)?:\s*)*")  # "[ERROR] ", "Invalid request: "
_ERROR_DUMP = _any_of(r"""\{\s*["'](error|object|message|detail|code|type)["']\s*:""")
_MESSAGE_FIELD = _any_of(r"""["'](?:error|message|detail)["']\s*:\s*(?P<quote>["'])(?P<text>.*?)(?<!\\)(?P=quote)""")


def unwrapped(message: str) -> str:
    """The engine's message, without the labels that a proxy puts before it or the error body that it quotes."""
    message = _without_labels(message[:2000])
    first_echo = _ECHO_FOLLOWS.search(message)
    # A dump that comes after "Invalid tool_choice:" or the like is the client's, and not an engine's error.
    if first_echo and _ERROR_DUMP.match(message, first_echo.start()) and (field := _MESSAGE_FIELD.search(message)):
        return _without_labels(field["text"])
    return message


def _without_labels(message: str) -> str:
    return _LABELS.sub("", message.strip(), count=1)


def own_words(message: str) -> str:
    """A message without the parts in which engines repeat a request: quotations, dumps and rejected values."""
    words = _QUOTED.sub("_", message[:500].strip())
    echo = _ECHO_FOLLOWS.search(words)
    return words[: echo.start()] if echo else words
