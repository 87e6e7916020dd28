"""netlink_client.py CASE: speaks RDMA netlink itself, for what the `rdma` tool never sends. Runs under uroce."""
import ctypes
import errno
import os
import socket
import struct
import sys
import time

NETLINK_USERSOCK, NETLINK_RDMA = 2, 20
REQUEST, ACK, DUMP = 1, 4, 0x300
ERROR = 2
GET, PORT_GET, RES_QP_GET, GET_CHARDEV = ((5 << 10) + command for command in (1, 5, 10, 15))
DEV_INDEX, DEV_NAME, PORT_INDEX, RES_LQPN = 1, 2, 3, 21
CHARDEV_TYPE, CHARDEV_NAME, CHARDEV_ABI, CHARDEV = 69, 70, 71, 72
HEADER = struct.Struct("IHHII")


def open_socket(protocol=NETLINK_RDMA):
    opened = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    opened.settimeout(30)
    return opened


def attribute(kind, value):
    data = struct.pack("I", value) if isinstance(value, int) else value
    return struct.pack("HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)


def message(kind, flags, *attributes):
    body = b"".join(attributes)
    return HEADER.pack(HEADER.size + len(body), kind, flags, 77, 0) + body


def receive(link):
    """The type and body of the next message."""
    data = link.recv(4096)
    length, kind, _, sequence, port = HEADER.unpack_from(data)
    assert (length, sequence, port) == (len(data), 77, link.getsockname()[0])
    return kind, data[HEADER.size:]


def receive_attributes(link, expected):
    kind, body = receive(link)
    assert kind == expected
    found = {}
    while body:
        length, name = struct.unpack_from("HH", body)
        found[name], body = body[4:length], body[length + -length % 4:]
    return found


def receive_error(link):
    kind, body = receive(link)
    assert kind == ERROR
    return -struct.unpack_from("i", body)[0]


def error_of(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        return error.errno
    return 0


def every_way_of_sending():
    request = message(GET, REQUEST | ACK, attribute(DEV_INDEX, 0))
    link = open_socket()
    assert link.send(request) == len(request)
    assert link.sendto(request, (0, 0)) == len(request)
    assert link.sendmsg([request[:5], request[5:]]) == len(request)
    assert os.write(link.fileno(), request) == len(request)
    link.dup().send(request + request)
    for _ in range(6):
        assert receive_attributes(link, GET)[DEV_NAME] == b"uroce0\0"
        assert receive_error(link) == 0
    link.setblocking(False)
    assert error_of(link.recv, 1) == errno.EAGAIN


def character_devices():
    link = open_socket()
    for kind, name, abi, more in (b"rdma_cm", b"rdma_cm", 4, b""), (b"uverbs", b"uverbs0", 1, attribute(DEV_INDEX, 0)):
        link.send(message(GET_CHARDEV, REQUEST, attribute(CHARDEV_TYPE, kind + b"\0"), more))
        found = receive_attributes(link, GET_CHARDEV)
        assert found[CHARDEV_NAME] == name + b"\0" and found[CHARDEV_ABI] == struct.pack("Q", abi)
        assert found[CHARDEV] == struct.pack("Q", os.stat(b"/dev/infiniband/" + name).st_rdev)


def device_indexes():
    verbs = ctypes.CDLL(None)
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    link = open_socket()
    for device in map(ctypes.c_void_p, verbs.ibv_get_device_list(None)[:2]):
        link.send(message(GET, REQUEST, attribute(DEV_INDEX, verbs.ibv_get_device_index(device))))
        assert receive_attributes(link, GET)[DEV_NAME] == verbs.ibv_get_device_name(device) + b"\0"


def bad_requests():
    device = attribute(DEV_INDEX, 0)
    link = open_socket()
    for request, error in [
            (message((5 << 10) + 999, REQUEST), errno.EOPNOTSUPP),
            (message((2 << 10) + 1, REQUEST | DUMP), errno.EOPNOTSUPP),
            (message(GET_CHARDEV, REQUEST, attribute(CHARDEV_TYPE, b"issm\0"), device), errno.EOPNOTSUPP),
            (message(GET_CHARDEV, REQUEST, attribute(CHARDEV_TYPE, b"rdma")), errno.EINVAL),
            (message(GET, REQUEST), errno.EINVAL),
            (message(GET, REQUEST, attribute(DEV_INDEX, 8)), errno.EINVAL),
            (message(GET, REQUEST, attribute(DEV_INDEX, b"\0")), errno.EINVAL),
            (message(GET, REQUEST, device, struct.pack("HH", 400, DEV_NAME)), errno.EINVAL),
            (message(GET, REQUEST, device, struct.pack("HH", 0, DEV_NAME)), errno.EINVAL),
            (message(GET, REQUEST, device)[:-1], errno.EINVAL),
            (message(PORT_GET, REQUEST, device, attribute(PORT_INDEX, 2)), errno.EINVAL),
            (message(RES_QP_GET, REQUEST, device, attribute(RES_LQPN, 5)), errno.ENOENT),
            (message(GET, ACK), 0)]:
        link.send(request)
        assert receive_error(link) == error, request


def other_sockets():
    request = message(GET, REQUEST | DUMP)
    assert error_of(open_socket(NETLINK_USERSOCK).send, request) == errno.ECONNREFUSED
    with open_socket() as gone:
        gone.bind((0x7572, 0))
    assert error_of(open_socket().sendto, request, (0x7572, 0)) == errno.ECONNREFUSED


def a_client_that_does_not_read():
    """Needs a process with more QPs than the smallest queue can describe."""
    request = message(RES_QP_GET, REQUEST | DUMP, attribute(DEV_INDEX, 0))
    with open_socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)
        link.send(request)
        assert error_of(link.send, request) == errno.ENOBUFS
    # The thread that sends the dump must end. The test's own timeout bounds this.
    while len(os.listdir("/proc/self/task")) > 1:
        time.sleep(0.01)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
