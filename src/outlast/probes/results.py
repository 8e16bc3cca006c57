"""What a probe is asked, and what it answers."""

from outlast.protocol.values import Value


class Gpu(Value):
    index: int
    uuid: str = ""
    fault: str = ""  # It follows the GPU's name in a sentence.
    total_bytes: int = 0
    free_bytes: int = 0
    shareable: bool = False  # Several processes may use it at once.
    memory_errors: int = 0  # Uncorrected ones, since the driver was loaded.


class GpuList(Value):
    """Empty where there is no NVML."""

    driver: str = ""
    gpus: list[Gpu] = []

    def find(self, name: str) -> Gpu | None:
        """By an entry of ``CUDA_VISIBLE_DEVICES``: an index, or the start of a UUID."""
        found = [g for g in self.gpus if name == str(g.index) or g.uuid.startswith(name)]
        return found[0] if len(found) == 1 else None


class ProductTask(Value):
    gpus: list[Gpu]  # With none, the CPU is tried.
    limit_s: float
