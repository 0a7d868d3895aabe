"""The child's entry point. It is run by path, so that it uses this copy of the engine and not pip's."""

import os
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO


def main(directory: Path) -> None:
    # Move the pipes off the standard streams, where a library could print into one or block on the other.
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr = os.fdopen(1, "w", 1, "utf-8", "backslashreplace", closefd=False)
    lines: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests, lines, directory), daemon=True).start()

    from hypercombiner.worker.server import Server

    server = Server(directory, responses)
    while True:
        server.handle_request(lines.get())


def _read_requests(requests: BinaryIO, lines: SimpleQueue[bytes], directory: Path) -> None:
    """Queue each request, and exit, even during one, when the client closes the pipe or dies."""
    with suppress(OSError):
        for line in requests:
            lines.put(line)
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    main(Path(sys.argv[1]))
