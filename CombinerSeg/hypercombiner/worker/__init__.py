"""Run the engine in a child process, so that a GUI neither waits for it nor imports torch.

`client.Worker` sends one request at a time, and `server.Server` runs it with a function of `handlers`.
"""

READY = b"hypercombiner is ready\n"
"""The line that separates the interpreter's start-up output from the child's messages."""
