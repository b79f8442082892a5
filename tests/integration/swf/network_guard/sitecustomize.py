"""On a process's PYTHONPATH, logs its connections and blocks all but those to the endpoint."""

import os
import sys
from urllib.parse import urlsplit

ENDPOINT = urlsplit(os.environ["AWS_ENDPOINT_URL"])


def check_connection(event, arguments):
    if event == "socket.getaddrinfo":
        address = arguments[:2]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        address = arguments[1][:2]
    else:
        return
    with open(os.environ["CONNECTION_LOG"], "a") as log:
        print("http://{}:{}".format(*address), file=log)
    if address != (ENDPOINT.hostname, ENDPOINT.port):
        raise PermissionError(f"{address} is not the endpoint")


sys.addaudithook(check_connection)
