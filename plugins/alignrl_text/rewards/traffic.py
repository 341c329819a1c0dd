"""Noticing that a reward sends requests, which may cost money and so must not be repeated."""

import socket
import ssl
import sys
from functools import cache

FREE_TOOL_IDS = (4, 3)
"""`sys.monitoring` reserves the others for debuggers, coverage and profilers."""
# A connection that is kept open is seen by its encrypted writes. Plain writes are C functions, and give no event.
_WATCHED = (socket.socket.__init__, ssl.SSLSocket.send, ssl.SSLObject.write)


class Traffic:
    """Counts new sockets and encrypted writes on every thread. Other code runs at full speed."""

    def __init__(self) -> None:
        self._count = 0
        monitoring, started = sys.monitoring, sys.monitoring.events.PY_START
        self._tool = next((tool for tool in FREE_TOOL_IDS if monitoring.get_tool(tool) is None), None)
        if self._tool is not None:
            monitoring.use_tool_id(self._tool, "alignrl")
            monitoring.register_callback(self._tool, started, self._note)
            for function in _WATCHED:
                monitoring.set_local_events(self._tool, function.__code__, started)

    def _note(self, *_: object) -> None:
        self._count += 1

    def count(self) -> int:
        """If nothing can be watched, it always rises."""
        self._count += self._tool is None
        return self._count


traffic = cache(Traffic)
