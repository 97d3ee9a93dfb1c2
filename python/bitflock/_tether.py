"""A script: PARENT PROGRAM WORD... becomes the program, which stops when its parent is gone.

A preexec_fn could do the same, but is not safe in a process with threads, as any with torch is.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
    if os.getppid() == int(sys.argv[1]):
        os.execv(sys.argv[2], sys.argv[2:])
