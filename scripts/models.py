"""A small real model for both engines: SmolLM2-135M-Instruct, converted once and kept in the cache.

Its publisher offers no GGUF file and conda-forge's llama.cpp has no converter, so Ollama converts it.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from scripts import cache, engines, programs
from scripts.cache import Unavailable

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Both engines serve it under NAME, so that each may finish an answer that the other began.
NAME = "smollm2"
# The same weights with the template that Ollama picks itself, which starts a new answer instead of continuing one.
CLOSED_TURN_NAME = "smollm2-closed-turn"
ENTRY = f"models/{NAME}"  # in the cache

# ChatML that leaves a final assistant message open.
OPEN_TURN_TEMPLATE = """\
{{- range $i, $m := .Messages }}{{- $last := eq (len (slice $.Messages $i)) 1 -}}<|im_start|>{{ .Role }}
{{ .Content }}{{ if not (and $last (eq .Role "assistant")) }}<|im_end|>
{{ if $last }}<|im_start|>assistant
{{ end }}{{ end }}{{ end }}"""


@dataclass(frozen=True)
class Model:
    directory: Path

    @property
    def gguf(self) -> Path:
        """The Q8_0 weights. They are alone in their directory, which therefore suits `--models-dir`."""
        return self.directory / "gguf" / f"{NAME}.gguf"

    @property
    def ollama_home(self) -> Path:
        return self.directory / "ollama"

    def on_llama_cpp(self, *arguments: str, context: int = 2048, slots: int = 2) -> engines.EngineProcess:
        return engines.llama_cpp("--model", self.gguf, "--alias", NAME, *arguments, context=context, slots=slots)

    def on_ollama(self, *, context: int = 2048) -> engines.EngineProcess:
        return engines.ollama(self.ollama_home, context=context)


def smollm2() -> Model:
    """Return the model, downloading and converting it on first use."""
    return Model(cache.entry(ENTRY, lambda directory: _build(Model(directory))))


def _build(model: Model) -> None:
    # The programs come first, so that nothing is downloaded that could not be used.
    ollama, quantize = programs.find("ollama"), programs.find("llama-quantize")
    model.ollama_home.mkdir(parents=True)
    model.gguf.parent.mkdir()
    print(f"Downloading {REPOSITORY} into {model.directory}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=model.directory) as scratch, engines.ollama(model.ollama_home) as server:
        source = Path(scratch)
        download(REPOSITORY, source)
        print("Converting it for Ollama and llama.cpp", file=sys.stderr, flush=True)

        def create(name: str, modelfile: str) -> None:
            (source / "Modelfile").write_text(modelfile)
            cache.build_step([ollama, "create", name, "--file", "Modelfile"], cwd=source, env=server.env)

        create(CLOSED_TURN_NAME, f"FROM .\nPARAMETER num_thread {engines.THREADS}\n")
        create(NAME, f'FROM {CLOSED_TURN_NAME}\nTEMPLATE """{OPEN_TURN_TEMPLATE}"""\n')
        modelfile = cache.build_step([ollama, "show", NAME, "--modelfile"], env=server.env)
    weights = next(line.removeprefix("FROM ") for line in modelfile.splitlines() if line.startswith("FROM "))
    # On a CPU, llama.cpp decodes Q8_0 about three times as fast as F16.
    cache.build_step([quantize, weights, model.gguf, "Q8_0"])


def download(repository: str, directory: Path) -> None:
    from huggingface_hub import snapshot_download  # slow to import, and needed once

    try:
        snapshot_download(
            repository,
            local_dir=directory,
            allow_patterns=["*.json", "model.safetensors", "merges.txt"],
            ignore_patterns=["*/*"],
        )
    except Exception as error:  # the hub's client raises the errors of whichever HTTP library it is built on
        raise Unavailable(f"{repository} could not be downloaded: {error}") from error


if __name__ == "__main__":
    programs.find("llama-server")
    print(smollm2().directory)
