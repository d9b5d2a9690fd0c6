"""Describes a device without keeping anything on it: torch looks at a GPU from a process that then ends."""

import multiprocessing
from multiprocessing.connection import Connection

from engine.facts import Device
from engine.runtime.host import describe_host, may_have_gpu


def _look(name: str, answer: Connection) -> None:
    try:
        from engine.runtime import hardware

        answer.send(hardware.describe(*hardware.choose(name)))
    except Exception as error:
        answer.send(error)


def survey(name: str) -> Device:
    if name == "cpu" or (name == "auto" and not may_have_gpu()):
        return describe_host()
    context = multiprocessing.get_context("spawn")
    receiving, sending = context.Pipe(duplex=False)
    process = context.Process(target=_look, args=(name, sending))
    process.start()
    sending.close()
    try:
        found = receiving.recv()
    except EOFError:
        found = RuntimeError(f"PyTorch crashed as it looked at the device {name}")
    process.join()
    if isinstance(found, Exception):
        raise found
    return found
