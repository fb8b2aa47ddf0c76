"""Finds the experts of an engine on this machine, from its models' files and its flags."""

from pathlib import Path
from typing import NamedTuple

from gateway.hardware.agent import model_files, processes
from gateway.hardware.agent.model_files import ModelFile
from gateway.hardware.agent.processes import Process
from gateway.hardware.launches import Answer, Launch, Mixture, Question


class Inspected(NamedTuple):
    path: str
    file: ModelFile | None  # None if it cannot be read
    mixture: Mixture


def answer(question: Question) -> Answer:
    """Blocks while it reads the process table and the files' headers."""
    server = processes.behind(question.port, question.engine, any_program=False) or Process()
    return Answer(tuple(inspect(launch, server).mixture for launch in question.launches))


def inspect(launch: Launch, server: Process) -> Inspected:
    """Reads the file of one of this server's models, as its flags amend it."""
    process, path = server, launch.path
    if launch.arguments is not None:
        process = server._replace(arguments=launch.arguments)
        path = process.option("--model", "-m") or path
    file = _read(path, process) if path else None
    if file is None:
        return Inspected(path, None, Mixture(offloaded=process.offloads_experts(None)))
    # On a dense model the flags have nothing to move.
    return Inspected(path, file, Mixture(file.experts, bool(file.experts) and process.offloads_experts(file.layers)))


def _read(path: str, process: Process) -> ModelFile | None:
    places = ((process.folder or Path()) / path, model_files.in_hub_cache(path, process.environment))
    files = (model_files.read(place, process.model_overrides) for place in places if place)
    return next((file for file in files if file is not None), None)
