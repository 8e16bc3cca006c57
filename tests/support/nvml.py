"""A stand-in for NVIDIA's management library, which is loaded as the real one is."""

import subprocess

from support.needs import need_program
from support.runs import SCRIPTS


class NvmlStandIn:
    """``variables`` give it to a process. See ``nvml_stand_in.c`` for what can be ``set``."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()
        output = ["-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1"]
        subprocess.run(
            [need_program("cc", "gcc"), *output, SCRIPTS / "nvml_stand_in.c"], check=True
        )
        self.variables = {"LD_LIBRARY_PATH": str(folder), "NVML_STAND_IN": str(folder)}

    def set(self, gpu, **values):
        for name, value in values.items():
            (self._folder / "new").write_text(str(value))
            (self._folder / "new").rename(self._folder / f"{gpu}.{name}")
