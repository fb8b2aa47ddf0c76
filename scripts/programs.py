"""Find a program that is not a Python package: on PATH, else in the cache, else from conda-forge."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from scripts import cache
from scripts.cache import Unavailable


@dataclass(frozen=True)
class Bundle:
    """Packages from conda-forge that share one directory in the cache."""

    name: str
    packages: tuple[str, ...]

    @property
    def entry(self) -> str:
        return f"programs/{self.name}"


LLAMA_CPP = Bundle("llama.cpp", ("llama.cpp=9222=cpu*",))
OLLAMA = Bundle("ollama", ("ollama=0.24.0=cpu*",))
WHISPER_CPP = Bundle("whisper.cpp", ("whisper.cpp=1.8.3",))
REDIS = Bundle("redis", ("redis-server=8.8.0",))
NGINX = Bundle("nginx", ("nginx=1.31.1",))
PROMETHEUS = Bundle("prometheus", ("prometheus=2.34.0",))
KUBERNETES = Bundle(
    "kubernetes",
    (
        "kubernetes-helm=4.2.0",
        "kubernetes-server=1.34.3",
        "kubernetes-client=1.34.3",
        "etcd=3.4.16",
        "docker-compose=5.5.1",
    ),
)

# None: only the system's own package manager provides it.
PROGRAMS: dict[str, Bundle | None] = {
    "llama-server": LLAMA_CPP,
    "llama-quantize": LLAMA_CPP,
    "ollama": OLLAMA,
    "whisper-server": WHISPER_CPP,
    "redis-server": REDIS,
    "nginx": NGINX,
    "prometheus": PROMETHEUS,
    "promtool": PROMETHEUS,
    "helm": KUBERNETES,
    "kubectl": KUBERNETES,
    "kube-apiserver": KUBERNETES,
    "etcd": KUBERNETES,
    "docker-compose": KUBERNETES,
    "haproxy": None,
    "chromium": None,
    "espeak-ng": None,
    "systemd-analyze": None,
}

# Debian installs nginx and haproxy here, and leaves it off an ordinary user's PATH.
SYSTEM_DIRECTORY = "/usr/sbin"


def on_system(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=SYSTEM_DIRECTORY)


def find(name: str) -> Path:
    """Return the path of a program in `PROGRAMS`, installing it into the cache if need be."""
    bundle = PROGRAMS[name]
    if installed := on_system(name):
        return Path(installed).absolute()
    if bundle is None:
        raise Unavailable(f"{name} is not on PATH; install it with your system's package manager")
    try:
        prefix = cache.entry(bundle.entry, lambda prefix: _install(bundle, prefix))
    except Unavailable as error:
        raise Unavailable(f"{name} is not on PATH, and {error}") from None
    if cached := shutil.which(name, path=f"{prefix / 'bin'}{os.pathsep}{prefix / 'sbin'}"):
        return Path(cached)
    raise Unavailable(f"{name} is missing from {prefix}; delete that directory to install it again")


def _install(bundle: Bundle, prefix: Path) -> None:
    micromamba = shutil.which("micromamba")
    if micromamba is None:
        raise Unavailable("neither is micromamba, which could fetch it from conda-forge")
    print(f"Installing {bundle.name} from conda-forge into {prefix}", file=sys.stderr, flush=True)
    channel = ["--override-channels", "--channel", "conda-forge"]
    cache.shown_step([micromamba, "create", "--yes", "--prefix", prefix, *channel, *bundle.packages])
