"""The stand-in's GPU: the kernels that have not finished, and the graphs that hold some."""

import threading

changed = threading.Condition()  # Guards all of the stand-in's state.
kernels = []  # Oldest first.
graphs = set()  # Those that have captured a collective, and have not been reset.


def wait_for(condition):
    with changed:
        changed.wait_for(condition)


class EndlessKernel:
    """Of a GPU that has failed. The host runs ahead of it, and no abort ends it."""

    finished, released = False, True

    def advance(self, *, held_up):
        pass


class Event:
    def __init__(self):
        self._before = list(kernels)

    def query(self):
        return all(kernel.finished for kernel in self._before)


class Stream:
    def record_event(self):
        return Event()

    def synchronize(self):
        wait_for(Event().query)


stream = Stream()


class Graph:
    """Stands for ``torch.cuda.CUDAGraph``, as far as an abort is concerned."""

    capturing = None

    def __init__(self):
        self.was_reset = False

    def capture_begin(self):
        Graph.capturing = self

    def capture_end(self):
        Graph.capturing = None

    def reset(self):
        with changed:
            self.was_reset = True
            graphs.discard(self)
            changed.notify_all()
