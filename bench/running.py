"""A command under way, all of its processes, and faults to put in their path. Tests use it too."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

BUILD = Path(__file__).resolve().parent.parent / "build"
PROGRAM = Path(os.environ.get("BITFLOCK_TEST_PROGRAM", BUILD / "bitflock"))
MARK = "STARTED_AS"
ALL_WORKERS = -1


def wait_until(condition: Callable[[], object], seconds: float = 60, pause: float = 0.01) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s in vain")
        time.sleep(pause)


def environment_of(process: int) -> dict[str, str]:
    """Empty once the process has ended."""
    try:
        entries = Path(f"/proc/{process}/environ").read_text(errors="replace").split("\0")
    except OSError:
        return {}
    return dict(entry.partition("=")[::2] for entry in entries)


def marked_processes(mark: str) -> list[int]:
    """Those that inherited the mark, whoever their parent is by now."""
    numbers = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [number for number in numbers if environment_of(number).get(MARK) == mark]


def send(process: int, number: int) -> bool:
    """Returns whether the process was still there."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, number)
        return True
    return False


def file_fault(
    pattern: str, action: str, amount: float, worker: int = ALL_WORKERS, nth: int = 0
) -> str:
    """A rule for tests/shim/file_faults.cpp."""
    return f"{worker} {nth} {action} {amount} {pattern}"


class Running:
    """Starts the program, behind `prefix` if there is one. Leaving the block kills what is left."""

    def __init__(
        self,
        *arguments: object,
        fault: str = "",
        prefix: Sequence[object] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.mark = uuid.uuid4().hex
        self.set_fault(fault)
        variables = {
            MARK: self.mark,
            "FILE_FAULTS": str(self.file("rule")),
            "LD_PRELOAD": str(BUILD / "libfile_faults.so"),
            "TMPDIR": self.folder.name,
        }
        with self.file("output").open("w") as output, self.file("messages").open("w") as messages:
            self.command = subprocess.Popen(
                [str(word) for word in (*prefix, PROGRAM, *arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=messages,
                env={**os.environ, **variables, **(environment or {})},
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self.processes():
            send(process, signal.SIGKILL)
        self.command.wait()
        self.folder.cleanup()

    def file(self, name: str) -> Path:
        return Path(self.folder.name) / name

    def set_fault(self, rule: str) -> None:
        self.file("next rule").write_text(rule)
        self.file("next rule").replace(self.file("rule"))

    def messages(self) -> str:
        return self.file("messages").read_text(errors="replace")

    def processes(self) -> list[int]:
        return marked_processes(self.mark)

    def workers(self) -> dict[int, int]:
        """The process of each worker that has started."""
        found = {}
        for process in self.processes():
            rank = environment_of(process).get("OMPI_COMM_WORLD_RANK")
            if rank is not None:
                found[int(rank)] = process
            elif process != self.command.pid and self.is_lone_worker(process):
                found[0] = process
        return found

    @staticmethod
    def is_lone_worker(process: int) -> bool:
        # A copy of the command that is about to become mpirun has no watch.
        with contextlib.suppress(OSError):
            threads = Path(f"/proc/{process}/task").glob("*/comm")
            return any(name.read_text() == "watch\n" for name in threads)
        return False

    def finish(self, seconds: float = 120) -> int:
        """The exit status. Raises if the command hangs, or leaves a process behind."""
        status = self.command.wait(seconds)
        if status == -signal.SIGKILL:  # it could not wait for them, so the kernel ends them
            wait_until(lambda: not self.processes(), 5)
        if strays := self.processes():
            raise ChildProcessError(f"processes {strays} outlived the command")
        return status
