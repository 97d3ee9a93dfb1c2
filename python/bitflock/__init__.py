"""Trains and compresses vision models, with the same result on any number of workers.

Each function runs the `bitflock` command of its name, and passes its progress on to `sys.stderr`.
"""

from bitflock._error import Error
from bitflock._runs import calibrate, codebook, compress, prune, qat, resume, run, train
from bitflock._summary import Summary
from bitflock._uses import decode, encode, eval, inspect, predict, report
from bitflock._verify import verify

__all__ = [
    "Error",
    "Summary",
    "calibrate",
    "codebook",
    "compress",
    "decode",
    "encode",
    "eval",
    "inspect",
    "predict",
    "prune",
    "qat",
    "report",
    "resume",
    "run",
    "train",
    "verify",
]
