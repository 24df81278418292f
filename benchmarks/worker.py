"""Call functions in another process, which is replaced when one of them fails."""

import math
import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class CallFailed(Exception):
    """The function raised, or its process died."""


class Worker:
    """A CUDA fault spoils its process for good, but a process for every call is slow to start."""

    def __init__(self) -> None:
        self._process: Any = None

    def call(self, function: Callable[[], Any], seconds: float = math.inf) -> Any:
        """Raises `CallFailed`, or `TimeoutError` after that many seconds."""
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send(function)
            if not self._pipe.poll(None if seconds == math.inf else seconds):
                raise TimeoutError(f"stopped after {seconds:.0f} s")
            result = self._pipe.recv()
            if isinstance(result, CallFailed):
                raise result
            return result
        except (EOFError, ConnectionError):
            raise CallFailed(f"its process died with status {self.close()}") from None
        except BaseException:
            self._process.kill()
            self.close()
            raise

    def close(self) -> int | None:
        """Let the process end, and give its exit status."""
        process, self._process = self._process, None
        if not process:
            return None
        self._pipe.close()
        process.join()
        return process.exitcode


def _serve(pipe: Connection) -> None:
    while True:
        try:
            function = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(function())
        except Exception as error:
            traceback.print_exc()
            pipe.send(CallFailed(f"{type(error).__name__}: {error}".splitlines()[0]))
