"""Receives Yagura's proxy from the host's daemon, over the VM's link, and installs it at the given path."""

import glob
import os
import queue
import socket
import struct
import sys
import threading
import time
from typing import BinaryIO, Dict, Optional

PORT_NAME: str = "org.yagura.proxy"
VSOCK_PORT: int = 0x5947
LAST_PRIVILEGED_PORT: int = 1023
# In protobuf: a Hello that opens the control stream, and a Welcome with `needs_program`.
PURPOSE_KEY: int = 0x18
WELCOME: bytes = b"\x08\x01\x10\x01\x88\x01\x01"
# Streams on the serial port.
BREAK: bytes = bytes(8 + (16 << 10) + 1)
SYNC: bytes = b"yagura\x00\x01"
START, END, OPEN, DATA, CREDIT, CLOSE = 0xA5, 0x5A, 1, 2, 3, 4
HALF_WINDOW: int = 128 << 10


class Stream:
    """A Hello comes in, a Welcome goes out, and a Program comes in. Each is a length and a message."""

    def __init__(self) -> None:
        self.buffer: bytearray = bytearray()
        self.received: int = 0
        self.is_greeted: bool = False
        self.program: Optional[bytes] = None

    def feed(self, data: bytes) -> bytes:
        """Buffers received bytes, and returns the reply to send, if any."""
        self.buffer += data
        self.received += len(data)
        end: int = 4 + int.from_bytes(self.buffer[:4], "little")
        if len(self.buffer) < end:
            return b""
        message: bytes = bytes(self.buffer[4:end])
        del self.buffer[:end]
        if self.is_greeted:
            self.program = message[message.index(b"\x7fELF") :]
            return b""
        self.is_greeted = message[4:5] != bytes([PURPOSE_KEY])
        return struct.pack("<I", len(WELCOME)) + WELCOME if self.is_greeted else b""


def from_vsock() -> Optional[bytes]:
    with socket.socket(socket.AF_VSOCK) as listener:
        listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
        listener.listen(1)
        connection, (cid, port) = listener.accept()
    with connection:
        # Like the proxy, accept only root on the host.
        if cid != socket.VMADDR_CID_HOST or port > LAST_PRIVILEGED_PORT:
            return None
        connection.settimeout(60)
        stream: Stream = Stream()
        while stream.program is None:
            data: bytes = connection.recv(1 << 16)
            if not data:
                break
            connection.sendall(stream.feed(data))
        return stream.program


def read(port: BinaryIO, length: int) -> bytes:
    data: bytes = port.read(length)
    if len(data) < length:
        raise EOFError("the host is not connected")
    return data


def packet(kind: int, channel: int, data: bytes = b"") -> bytes:
    return struct.pack("<BBHI", START, kind, len(data), channel) + data + bytes([END])


def receive(port: BinaryIO, answers: BinaryIO) -> Optional[bytes]:
    def send(data: bytes) -> None:
        answers.write(data)
        answers.flush()

    send(BREAK)
    recent: bytes = b""
    while recent != SYNC:
        recent = recent[-7:] + read(port, 1)
    send(SYNC + read(port, 8))
    streams: Dict[int, Stream] = {}
    while True:
        start, kind, length, channel = struct.unpack("<BBHI", read(port, 8))
        body: bytes = read(port, length + 1)
        if start != START or body[-1] != END:
            return None
        if kind == OPEN:
            streams[channel] = Stream()
        elif kind == DATA and channel in streams:
            stream: Stream = streams[channel]
            credited: int = stream.received // HALF_WINDOW
            answer: bytes = stream.feed(body[:-1])
            if answer:
                send(packet(DATA, channel, answer))
            if stream.received // HALF_WINDOW > credited:
                send(packet(CREDIT, channel))
            if stream.program is not None:
                send(packet(CLOSE, channel))
                return stream.program


def from_serial_port() -> Optional[bytes]:
    for name in glob.glob("/sys/class/virtio-ports/*/name"):
        with open(name) as file:
            if file.read().strip() != PORT_NAME:
                continue
        descriptor: int = os.open("/dev/" + name.split("/")[-2], os.O_RDWR)
        with open(descriptor, "rb") as port, open(os.dup(descriptor), "wb") as answers:
            return receive(port, answers)
    return None


def retry(is_vsock: bool, programs: "queue.Queue[bytes]") -> None:
    """Retries forever: the link may be hot-plugged later, and the daemon may restart."""
    while True:
        try:
            program: Optional[bytes] = from_vsock() if is_vsock else from_serial_port()
            if program is not None:
                return programs.put(program)
        except (OSError, EOFError, ValueError):
            pass
        time.sleep(1)


def main(path: str) -> None:
    programs: "queue.Queue[bytes]" = queue.Queue()
    for is_vsock in (False, True) if os.path.exists("/dev/vsock") else (False,):
        threading.Thread(target=retry, args=(is_vsock, programs), daemon=True).start()
    program: bytes = programs.get()
    with open(path + ".new", "wb") as file:
        file.write(program)
        file.flush()
        os.fchmod(file.fileno(), 0o755)
        os.fsync(file.fileno())
    os.rename(path + ".new", path)
    # The other thread may be blocked in a read.
    os._exit(0)


main(sys.argv[1])
