"""The `bitflock` command of the wheel."""

import os
import sys
from typing import NoReturn

from bitflock._error import Error
from bitflock._program import find_program


def main() -> NoReturn:
    """Becomes the program, so that signals, streams and the exit status are its own."""
    try:
        program, environment = find_program()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    os.execve(program, [str(program), *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
