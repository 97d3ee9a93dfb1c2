"""Runs the program as a child: its progress, Ctrl-C, and its failure as an exception."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from bitflock._error import SIGNAL_BASE, Error
from bitflock._program import find_program

TETHER = Path(__file__).with_name("_tether.py")
KEPT_LINES = 200


def execute(words: Sequence[str]) -> str:
    """Returns the standard output."""
    program, environment = find_program()
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [sys.executable, "-I", "-S", TETHER, str(os.getpid()), program, *words],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            env=environment,
            encoding="utf-8",
            errors="backslashreplace",
        ) as child,
    ):
        try:
            messages, interrupted = follow(child)
        except BaseException:  # such as a caller's timeout; the run saves a checkpoint
            child.terminate()
            raise
        failure = error_from(messages, child.returncode) if child.returncode != 0 else None
        # As itself, so that a loop which catches Error does not go on to its next run.
        if interrupted:
            raise KeyboardInterrupt from failure
        if failure:
            raise failure
        output.seek(0)
        return os.fsdecode(output.read())


def follow(child: "subprocess.Popen[str]") -> tuple[str, bool]:
    """Until it has ended. Returns its last messages, and whether there was a Ctrl-C."""
    lines: deque[str] = deque(maxlen=KEPT_LINES)
    interrupted = False
    while True:
        try:
            for line in child.stderr or ():
                lines.append(line)
                # Through sys.stderr, which a notebook shows, unlike the descriptor.
                print(line, end="", file=sys.stderr, flush=True)
            child.wait()
            return "".join(lines), interrupted
        except KeyboardInterrupt:
            interrupted = True
            # If the terminal has sent it one too, the program counts the two as one.
            child.send_signal(signal.SIGINT)


def error_from(messages: str, returncode: int) -> Error:
    if returncode < 0:
        name = signal.strsignal(-returncode)
        return Error(f"bitflock was ended by a signal ({name})", SIGNAL_BASE - returncode)
    # The last verdict; the lines that go on from it are indented.
    verdict = re.search(r"(?s).*^(?:error: |(?=stopped by SIG))(.*)", messages, re.M)
    text = (verdict[1] if verdict else messages).strip()
    return Error(text or f"bitflock ended with status {returncode}", returncode)
