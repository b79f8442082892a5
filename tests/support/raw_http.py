"""Sends an HTTP request to a test's own server, from a socket that has a chosen owner."""

import os
import socket


def send_as_user(uid: int, address: tuple[str, int], request_head: str) -> bytes:
    """Returns all that the server sends before it closes the connection."""
    with socket.create_connection(address, timeout=30) as connection:
        os.fchown(connection.fileno(), uid, -1)
        connection.sendall(f"{request_head}\r\nConnection: close\r\n\r\n".encode())
        return b"".join(iter(lambda: connection.recv(4096), b""))
