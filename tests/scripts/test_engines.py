"""What lets several processes start servers side by side."""

import socket
import sys

from scripts.engines import LOOPBACK, EngineProcess, free_port

TALKATIVE_SERVER = """
import http.server, sys, threading
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.SimpleHTTPRequestHandler)
http.server.SimpleHTTPRequestHandler.log_message = lambda *_: None
threading.Thread(target=server.serve_forever).start()
for number in range(200_000):
    print(number, flush=True)
"""


def test_a_free_port_is_given_to_nobody_else_and_a_server_can_take_it():
    ports = [free_port() for _ in range(300)]
    others = set()
    for _ in range(1000):
        with socket.create_server((LOOPBACK, 0)) as other:
            others.add(other.getsockname()[1])

    assert len(set(ports)) == len(ports)
    assert others.isdisjoint(ports)
    socket.create_server((LOOPBACK, ports[0])).close()


def test_reading_an_engines_log_does_not_move_where_it_writes():
    port = free_port()
    with EngineProcess([sys.executable, "-c", TALKATIVE_SERVER, str(port)], {}, port, "/") as engine:
        while not (log := engine.log()).endswith("\n199999\n"):
            assert log.startswith("0\n1\n2\n") or len(log) < 6
    assert log.split() == [str(number) for number in range(200_000)]
