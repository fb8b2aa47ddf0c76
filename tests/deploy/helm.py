"""Helm, kept away from the user's own clusters and settings."""

import json
import os
from pathlib import Path

from ruamel.yaml import YAML

from scripts.testing import require
from tests.deploy.processes import CHART, run

LEAST = YAML(typ="safe").load(CHART / "ci" / "default-values.yaml")
FULL = YAML(typ="safe").load(CHART / "ci" / "full-values.yaml")

EXTRAS = YAML(typ="safe").load(Path(__file__).with_name("extra_values.yaml"))


class Objects(list):
    """Kubernetes objects."""

    def of(self, kind):
        return {each["metadata"]["name"]: each for each in self if each["kind"] == kind}

    def one(self, kind, name="pacelane"):
        return self.of(kind)[name]

    def workload(self, name="pacelane"):
        return (self.of("Deployment") | self.of("StatefulSet") | self.of("DaemonSet"))[name]["spec"]

    def pod(self, name="pacelane"):
        return self.workload(name)["template"]


class Helm:
    def __init__(self, directory):
        self._program = require("helm")
        self.kubeconfig = directory / "kubeconfig"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(directory), "KUBECONFIG": str(self.kubeconfig)}

    def __call__(self, *arguments, values=None, check=True):
        given = [] if values is None else ["--values", "-"]
        return run(self._program, *arguments, *given, input=json.dumps(values), env=self.env, check=check)

    def render(self, values, *arguments, release="pacelane"):
        text = self("template", release, CHART, *arguments, values=values).stdout
        return Objects(filter(None, YAML(typ="safe").load_all(text)))
