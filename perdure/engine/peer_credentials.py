"""Identifies the user at the other end of a loopback TCP connection, through Linux's sock_diag."""

import logging
import os
import socket
import struct
from functools import cache

logger = logging.getLogger("perdure")

type Address = tuple[str, int]

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLM_F_REQUEST = 1
ALL_BITS = 0xFFFFFFFF  # as a mask it selects every TCP state, and as a cookie any socket
# `nlmsghdr` and `inet_diag_req_v2`. The ports and addresses are in network byte order.
_REQUEST = struct.Struct("=IHHII BBxxI 2s2s16s16sIII")
# Of `nlmsghdr` and `inet_diag_msg`: the message type, the remote port, the uid and the inode.
_RESPONSE = struct.Struct("=4xH10x 6x2s56xII")


def is_other_user(client: Address | None, server: Address | None) -> bool:
    """Returns whether a user other than this process's and root may own the client's socket."""
    if not _can_find_owners():
        return False
    return not (client and server) or _find_owner(client, server) not in (0, os.geteuid())


@cache
def _can_find_owners() -> bool:
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            if _find_owner(listener.getsockname(), ("0.0.0.0", 0)) is not None:
                return True
    except OSError, AttributeError:  # Only Linux has `AF_NETLINK`.
        pass
    logger.warning("this system does not identify local users, so any of them can use this port")
    return False


def _find_owner(local: Address, remote: Address) -> int | None:
    """Returns the uid of the socket with these addresses, or None if it has been closed."""
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    ports = [port.to_bytes(2) for _, port in (local, remote)]
    hosts = [socket.inet_pton(family, host) for host, _ in (local, remote)]
    header = (_REQUEST.size, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0)
    query = (family, socket.IPPROTO_TCP, ALL_BITS, *ports, *hosts, 0, ALL_BITS, ALL_BITS)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as netlink:
        netlink.send(_REQUEST.pack(*header, *query))
        response = netlink.recv(4096)
    message_type, remote_port, uid, inode = _RESPONSE.unpack_from(response)
    # The kernel falls back to a listener on the port, and reports uid 0 for a closed socket.
    is_match = message_type == SOCK_DIAG_BY_FAMILY and remote_port == ports[1] and inode
    return uid if is_match else None
