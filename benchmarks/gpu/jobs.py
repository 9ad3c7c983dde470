"""Runs jobs in processes of their own, so that a crash, a hang or a CUDA fault ends only one."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

# A job gets a function to send (name, value) with, as often as it has something to report.
Send = Callable[[tuple[str, Any]], None]
Job = Callable[[Send], None]

OUT_OF_TIME = "out of time"


def _work(job: Job, pipe: Connection) -> None:
    os.setsid()  # so that ending this job also ends the processes that it starts
    os.dup2(2, 1)  # what a job prints is progress, not a result
    try:
        job(pipe.send)
    except Exception:
        pipe.send(("error", traceback.format_exc()))


def run(jobs: Iterable[Job], deadline: float) -> Iterator[tuple[str, Any]]:
    """What the jobs send, as it comes. They run side by side until `deadline` (time.monotonic).

    A job that raises or dies adds ("error", why), and one that is cut short (OUT_OF_TIME, None).
    """
    context = multiprocessing.get_context("spawn")
    running: dict[Any, Any] = {}
    try:
        for job in jobs:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(job, sender))
            process.start()
            sender.close()
            running[receiver] = process
        while running and (left := deadline - time.monotonic()) > 0:
            ready: list[Any] = wait(list(running), left)
            for receiver in ready:
                try:
                    yield receiver.recv()
                except EOFError:
                    process = running.pop(receiver)
                    process.join()
                    if process.exitcode:
                        yield "error", f"the process ended with status {process.exitcode}"
        if running:
            yield OUT_OF_TIME, None
    finally:
        for process in running.values():
            process.kill()
            with suppress(ProcessLookupError):  # it hadn't come to setsid yet
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
