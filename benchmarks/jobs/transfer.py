"""Prints the seconds in which 1 GiB goes over TCP into a new tensor of another process."""

import os
import socket
import statistics
import time

import torch

ROUNDS, SIZE = 3, 2**30
with socket.create_server(("127.0.0.1", 0)) as server:
    if os.fork() == 0:
        data = torch.ones(SIZE, dtype=torch.uint8).numpy()
        with socket.create_connection(server.getsockname()) as sender:
            while sender.recv(1):
                sender.sendall(data)
        os._exit(0)
    times = []
    with server.accept()[0] as receiver:
        for _ in range(1 + ROUNDS):
            began = time.perf_counter()
            receiver.send(b"!")
            receiver.recv_into(torch.empty(SIZE, dtype=torch.uint8).numpy(), 0, socket.MSG_WAITALL)
            times.append(time.perf_counter() - began)
os.wait()
print(statistics.median(times[1:]))
