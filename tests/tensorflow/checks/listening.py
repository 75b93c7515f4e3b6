"""Where TensorFlow's server can be reached."""

import psutil


def check_the_server_is_bound_to_loopback(case):
    """A socket that listens keeps its address for good, so this also holds for its first moments."""
    sockets = psutil.Process().net_connections("tcp")
    found = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    case.expect(found == {"127.0.0.1"}, str(found))
