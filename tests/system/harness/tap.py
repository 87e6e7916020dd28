"""A capture of the RoCE frames that reach an interface."""
import contextlib
import socket

import pytest

ETH_P_ALL = 3
SO_RCVBUFFORCE = 33
IPV6 = b"\x86\xdd"
ROCE_PORT = (4791).to_bytes(2, "big")


class Tap(contextlib.AbstractContextManager):
    def __init__(self, host, netdev=None):
        with host.entered():
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
            self._socket.bind((netdev or host.netdev, ETH_P_ALL))
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 256 << 20)
        except PermissionError:
            self._socket.close()
            pytest.skip("a capture buffer of this size needs root")

    def frames(self):
        """Those since the last call. A GSO batch is one frame, unless the sender has called send_single_packets."""
        frames = []
        with contextlib.suppress(BlockingIOError):
            while True:
                frame, (_, _, direction, _, _) = self._socket.recvfrom(10000, socket.MSG_DONTWAIT)
                port = frame[56:58] if frame[12:14] == IPV6 else frame[36:38]
                if direction == socket.PACKET_HOST and port == ROCE_PORT:
                    frames.append(frame)
        return frames

    def __exit__(self, *_):
        self._socket.close()
