"""The request fields that are known to survive a resume, on each engine. A field that is not listed does not.

A resumed answer is a new request, in which the text so far is prompt. A field survives if the engine ignores it, or
applies it to each token with no memory, or fills that memory from the prompt.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gateway.domain import Api, Refusal
from gateway.protocols.fields import Body, field
from gateway.protocols.ollama.native import OllamaForm
from gateway.protocols.request import Conversion, Request


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# `Request.why_not_continued` judges the values of those that could constrain the answer, such as `tool_choice`.
_EVERY_API = _names("model stream tools tool_choice temperature top_p metadata service_tier")
_OPENAI = _EVERY_API | _names("""
    stream_options parallel_tool_calls store user safety_identifier prompt_cache_key prompt_cache_retention
""")
_CHAT = _OPENAI | _names("""
    messages max_tokens max_completion_tokens n_predict n response_format top_k min_p typical_p logit_bias ignore_eos
    reasoning_effort verbosity chat_template_kwargs keep_alive mirostat_tau mirostat_eta repeat_last_n cache_prompt
    cache_salt priority timings_per_token return_progress
""")
_MESSAGES = _EVERY_API | _names("""
    messages system max_tokens top_k cache_control context_management thinking.type thinking.display
""")
_RESPONSES = _OPENAI | _names("""
    input instructions max_output_tokens include truncation client_metadata reasoning.effort reasoning.summary
    text.format text.verbosity
""")
# llama.cpp and Ollama feed the prompt to their sampler, and hold back only what may be the start of a stop string.
_STOP_AND_PENALTIES = _names("stop presence_penalty frequency_penalty repeat_penalty repetition_penalty")
_LLAMA_CPP = _STOP_AND_PENALTIES | _names("""
    dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers dynatemp_range dynatemp_exponent
    xtc_probability xtc_threshold top_n_sigma min_keep samplers reasoning_format lora id_slot n_keep
""")
# vLLM's other penalties count only what the request itself wrote. With `stop`, its events end in mid-word.
_VLLM = _names("repetition_penalty repeat_penalty stop_token_ids skip_special_tokens request_id")
_OLLAMAS_OWN_FIELDS = _names("keep_alive truncate shift")
_OLLAMAS_OWN_OPTIONS = _names("""
    num_ctx num_predict num_keep num_batch num_gpu num_thread main_gpu use_mmap use_mlock numa low_vram f16_kv tfs_z
    penalize_newline
""")

# These would start counting again, which does no harm once the reasoning is over.
THINKING_BUDGETS = _names("thinking.budget_tokens thinking_budget_tokens reasoning_budget_tokens thinking_token_budget")
# The values with which a field asks for nothing.
NEUTRAL: Mapping[str, object] = {
    **dict.fromkeys(_names("presence_penalty frequency_penalty mirostat dry_multiplier xtc_probability"), 0),
    **dict.fromkeys(_names("min_tokens top_logprobs n_probs dynatemp_range"), 0),
    **dict.fromkeys(_names("repeat_penalty repetition_penalty length_penalty best_of"), 1),
    **dict.fromkeys(_names("logprobs echo include_stop_str_in_output use_beam_search background"), False),
    **dict.fromkeys(_names("include_reasoning add_generation_prompt skip_special_tokens"), True),
    "continue_final_message": False,
    "seed": -1,
    "modalities": ["text"],
}
EMPTY: tuple[object, ...] = (None, "", [], {})
PLAIN_NAME = re.compile(r"[\w.]{1,48}", re.ASCII)


class Resuming(NamedTuple):
    """How one engine resumes an answer."""

    fields: Mapping[Api, frozenset[str]]  # that survive with any value
    values: Mapping[str, Collection[object]] = {}  # of fields that survive only with these
    conversion: Conversion = Conversion()
    in_reasoning: bool = True  # False if no model's reasoning can be joined exactly in its middle


RESUMING: Mapping[str, Resuming] = {  # by engine name
    "llama.cpp": Resuming(
        {
            Api.CHAT: _CHAT | _LLAMA_CPP,
            Api.MESSAGES: _MESSAGES | _names("chat_template_kwargs output_config.effort messages.system"),
            Api.RESPONSES: _RESPONSES | _CHAT | _LLAMA_CPP,  # it hands the other fields on to chat
        },
        {"seed": (2**32 - 1,)},  # -1, as it reports it
        Conversion(billing_header="blanked", results_last=True, passes_effort=True),
    ),
    "vllm": Resuming(
        {
            Api.CHAT: _CHAT | _VLLM,
            Api.MESSAGES: _MESSAGES | {"chat_template_kwargs"},
            Api.RESPONSES: _RESPONSES | _names("top_k cache_salt priority request_id"),
        },
        {"output_config.effort": ("low", "medium", "high")},  # some versions refuse other levels on chat
        Conversion(billing_header="dropped", result_separator="\n", passes_effort=True),
    ),
    "ollama": Resuming(
        {
            Api.CHAT: _CHAT | _STOP_AND_PENALTIES | _names("reasoning options think"),
            Api.MESSAGES: _MESSAGES | {"messages.system"},
            Api.RESPONSES: _RESPONSES,
        },
        # Its /v1 chat would drop `top_k`, and replace the model's own temperature and `top_p` with 1.
        conversion=Conversion(messages_form=OllamaForm("chat", {}, {})),
        in_reasoning=False,  # its parsers trim the space at the start of reasoning
    ),
    "openai": Resuming({Api.CHAT: _CHAT, Api.MESSAGES: _MESSAGES, Api.RESPONSES: _RESPONSES}),
}


class Resumable(NamedTuple):
    """Where a request's answer could be resumed, as far as the request alone tells. It holds no prompt text."""

    engines: frozenset[str]  # by name
    why_not: Mapping[str, str]  # for each other engine, a clause such as "`seed` would not survive a resume"


_EVERYWHERE = Resumable(frozenset(RESUMING), {})
_ON_EVERY_ENGINE = {Api.CHAT: _CHAT, Api.MESSAGES: _MESSAGES, Api.RESPONSES: _RESPONSES}


def resumable_on(request: Request) -> Resumable:
    """Reads no message. The lane must still show that it would go on, and the answer may become a tool call."""
    if not request.may_be_continued:
        return Resumable(frozenset(), dict.fromkeys(RESUMING, request.why_not_continued() or ""))
    if not request.native and request.settings().keys() <= _ON_EVERY_ENGINE.get(request.api, frozenset()):
        return _EVERYWHERE
    why_not = {engine: why for engine in RESUMING if (why := why_not_resumed(request, engine))}
    return Resumable(_EVERYWHERE.engines.difference(why_not), why_not)


def why_not_resumed(request: Request, engine: str, in_reasoning: bool = False) -> str | None:
    """Names the first field that a resume on this engine might spoil, if there is one."""
    if in_reasoning and not RESUMING[engine].in_reasoning:
        return "reasoning would not survive a resume"
    name = _first_unknown(request, RESUMING[engine], in_reasoning)
    if name is None and isinstance(request.native, OllamaForm) and request.native.engine == engine:
        name = _first_unknown_on_ollamas_api(request.native, request.body)
    if name is None:
        return None
    return f"{f'`{name}`' if PLAIN_NAME.fullmatch(name) else 'an unknown field'} would not survive a resume"


def _first_unknown(request: Request, resuming: Resuming, in_reasoning: bool) -> str | None:
    settings, known = request.settings(), resuming.fields.get(request.api, ())
    for name in settings:
        if name in known or (name in THINKING_BUDGETS and not in_reasoning):
            continue
        if not _is_harmless(settings, name, resuming.values.get(name, ())):
            return name
    return None


def _first_unknown_on_ollamas_api(form: OllamaForm, translated: Body) -> str | None:
    """Looks at what the translation leaves out, which only an Ollama lane is sent."""
    if form.endpoint == "generate":
        return "context"  # the reply ends with it, and only /api/chat can be given the start of an answer
    for settings, known in ((form.fields, _OLLAMAS_OWN_FIELDS), (form.options, _OLLAMAS_OWN_OPTIONS)):
        for name in settings:
            if name not in known and name not in translated and not _is_harmless(settings, name):
                return name
    return None


def _is_harmless(settings: Body, name: str, values: Collection[object] = ()) -> bool:
    try:
        value = field(settings, name)
    except Refusal:  # the engine is to judge it
        return False
    return value in EMPTY or value == NEUTRAL.get(name) or value in values
