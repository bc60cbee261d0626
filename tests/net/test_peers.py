"""Learning who is at the other end of a connection on loopback."""

import os
import socket
import struct

import pytest

from qsbx._net import peers


def test_a_connection_has_its_user_until_it_is_gone():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(there := listener.getsockname()) as client:
            here = client.getsockname()
            assert peers.owner(here, there) == os.geteuid()
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with pytest.raises(OSError):
            peers.owner(here, there)
        with pytest.raises(OSError):  # A listener on that port is not taken for the connection.
            peers.owner(there, here)


def test_what_is_left_of_a_closed_connection_is_not_taken_for_roots():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(there := listener.getsockname()) as client:
            here = client.getsockname()
        listener.accept()[0].close()
        with pytest.raises(OSError):
            peers.owner(here, there)
