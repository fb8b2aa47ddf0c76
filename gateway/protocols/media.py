"""Finds the media in a part of a prompt, and whether an engine would have to fetch it."""

import re
from typing import Any

# An engine may go by these fields whatever the part's `type` says, as vLLM does.
URL_FIELDS = frozenset({"image_url", "audio_url", "video_url", "file_url"})
BARE_FIELDS = frozenset({"image", "audio", "video"})  # they hold a URL too, in SGLang's embedding inputs
# These hold base64, or an object with it. llama.cpp takes a URL in its place.
DATA_FIELDS = frozenset({"input_audio", "input_video", "file", "file_data", "source"})
MEDIA_FIELDS = URL_FIELDS | BARE_FIELDS | DATA_FIELDS

# Each of Ollama's `images` is made a data: URL as it comes, even if it is an address.
_DATA_URL = re.compile(r"data:(?![^,]{0,100};base64,\s{0,9}[a-z]{1,20}://)", re.IGNORECASE | re.ASCII)
_ADDRESS = re.compile(r"http|[^:]{0,40}:", re.IGNORECASE)  # base64 has no colon


def url_fields(part: dict[str, Any], is_input: bool) -> set[str]:
    """The part's fields that hold a URL. `is_input` says that it is an input to embed or rank, and not a message's."""
    names = part.keys() & URL_FIELDS
    return names | (part.keys() & BARE_FIELDS) if is_input or str(part.get("type")) in BARE_FIELDS else names


def links_to_media(part: dict[str, Any], is_input: bool) -> bool:
    """Whether the part gives an address or a path in place of the media itself."""
    urls, data = [part[name] for name in url_fields(part, is_input)], [part.get("file_data")]
    for holder in (*urls, *(part[name] for name in part.keys() & DATA_FIELDS)):
        if isinstance(holder, dict):
            urls += [holder.get("url"), holder.get("file_url")]
            if holder is not part.get("source"):  # its `data` is a document's text, or is made a data: URL
                data += [holder.get("data"), holder.get("file_data")]
    urls += [each for each in data if isinstance(each, str) and _ADDRESS.match(each)]
    return any(isinstance(url, str) and url and not _DATA_URL.match(url) for url in urls)
