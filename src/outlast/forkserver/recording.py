"""Tells the agent which libraries a worker imports, so that a fork server can import them too.

Only outermost imports are recorded: those of the script, and those that a library makes lazily. The
record ends at the first import that may depend on what the script has done before it. ``replay``
makes the checks that need a process which has not trained.
"""

import contextlib
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import xxhash

from outlast.forkserver import import_hooks
from outlast.protocol.local_messages import Imported
from outlast.worker import link

# Importing these does no work of the user's. Any other package counts as a part of the script,
# unless one of these has imported it.
_LIBRARIES = {
    "PIL", "accelerate", "datasets", "deepspeed", "diffusers", "einops", "evaluate",
    "huggingface_hub", "jinja2", "lightning", "lightning_fabric", "matplotlib", "numpy", "outlast",
    "pandas", "peft", "pytorch_lightning", "rich", "safetensors", "scipy", "sentence_transformers",
    "sklearn", "tensorboard", "timm", "tokenizers", "torch", "torchaudio", "torchmetrics",
    "torchvision", "tqdm", "transformers", "trl", "wandb", "yaml",
}  # fmt: skip
# Native code reads variables unseen. It reads these, if at all, only after it has been imported.
_READ_LATE = (
    "ACCELERATE_", "CUBLAS_WORKSPACE_CONFIG", "CUDA_VISIBLE_DEVICES", "FSDP_", "GLOO_", "HF_",
    "LOCAL_", "MASTER_", "MLFLOW_", "NCCL_", "PL_", "PYTHONHASHSEED", "RANK", "TOKENIZERS_",
    "TORCHINDUCTOR_", "TORCH_NCCL_", "TRANSFORMERS_", "WANDB_", "WORLD_SIZE",
)  # fmt: skip
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def start() -> None:
    recorder = _Recorder()
    import_hooks.watch(recorder.wants, recorder.around)


def digest(modules: Iterable[str]) -> int:
    """Hashes where the modules are from, and the functions and classes that their names stand for.

    It differs if a module has picked up something that the script had patched.
    """
    lines = []
    for module in modules:
        names = _namespace(module)
        lines.append(f"{module} {names.get('__file__')}")
        for name, value in list(names.items()):
            if type(value) is FunctionType:
                lines.append(f"{name} {value.__code__.co_filename} {value.__code__.co_firstlineno}")
            elif issubclass(type(value), type):
                lines.append(f"{name} {type.__repr__(value)}")
    return xxhash.xxh3_64_intdigest("\n".join(sorted(lines)).encode(errors="replace"))


class _Recorder:
    def __init__(self) -> None:
        self._libraries = _LIBRARIES | sys.stdlib_module_names
        self._nested: list[str] | None = None  # What the import that is under way has looked for.
        self._ended = False
        self._after_last = _process_state()
        self._set_by_script: set[str] = set()  # Keys of that state.

    def wants(self, name: str) -> bool:
        if self._ended or threading.current_thread() is not threading.main_thread():
            return False
        if self._nested is not None:
            self._nested.append(name)
            return False
        return name.partition(".")[0] in self._libraries

    @contextlib.contextmanager
    def around(self, module: ModuleType) -> Iterator[None]:
        name, agent = module.__name__, link.attach()
        if agent is None or self._ended or self._nested is not None or not is_installed(name):
            yield
            return
        before = _process_state()
        self._set_by_script |= _differing(self._after_last, before)
        self._nested = nested = [name]
        try:
            yield
        finally:
            self._nested, self._after_last = None, _process_state()
        modules = sorted(sys.modules.keys() & nested)
        self._libraries |= {module for module in modules if "." not in module}
        variables = [key[1:] for key in self._set_by_script if key.startswith("$")]
        self._ended = self._depends_on_script(modules, variables, before)
        agent.send(Imported(name, modules, None if self._ended else digest(modules), variables))

    def _depends_on_script(
        self, modules: list[str], variables: list[str], before: dict[str, object]
    ) -> bool:
        others = [name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names]
        changed = self._set_by_script
        drawn = {key for key in _differing(before, self._after_last) if key.endswith("random")}
        is_native = any(str(_namespace(name).get("__file__")).endswith(".so") for name in others)
        return (
            not all(map(is_installed, modules))
            or bool(drawn & changed)  # Without this import, the script would draw other numbers.
            or "dtype" in changed
            # A package sets up its logging and its paths when it is first imported.
            or ("surroundings" in changed and any("." not in name for name in others))
            or (is_native and not all(name.startswith(_READ_LATE) for name in variables))
        )


def _process_state() -> dict[str, object]:
    """What a script can set, and an import can read."""
    state: dict[str, object] = {f"${name}": value for name, value in os.environ.items()}
    logging = sys.modules.get("logging")
    torch: Any = sys.modules.get("torch")
    state["surroundings"] = (
        sys.stdout,
        sys.stderr,
        list(logging.root.handlers) if logging and _is_loaded("logging") else [],
        os.readlink("/proc/self/cwd"),
        os.sched_getaffinity(0),
        sys.getdlopenflags(),
    )
    if _is_loaded("random"):
        state["random"] = sys.modules["random"].getstate()
    if _is_loaded("numpy.random"):
        generator = sys.modules["numpy.random"].get_state(legacy=False)["state"]
        state["numpy.random"] = [getattr(v, "tobytes", v.__str__)() for v in generator.values()]
    if _is_loaded("torch") and hasattr(torch, "default_generator"):
        state["torch.random"] = torch.default_generator.get_state().tolist()
        state["dtype"] = torch.get_default_dtype()
    return state


def _differing(before: dict[str, object], after: dict[str, object]) -> set[str]:
    return {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}


def _is_loaded(module: str) -> bool:
    spec = _namespace(module).get("__spec__")
    return spec is not None and not getattr(spec, "_initializing", False)


def is_installed(module: str) -> bool:
    """Whether a loaded module is a library's, and not the user's."""
    path = _namespace(module).get("__file__")
    return module != "__main__" and (
        not isinstance(path, str)  # It is built in, or a namespace package.
        or module.partition(".")[0] == "outlast"
        or path.startswith(_STANDARD_LIBRARY)
        or "/site-packages/" in path
        or "/dist-packages/" in path
    )


def _namespace(module: str) -> dict[str, object]:
    """Goes around ``getattr``, which would make a lazy module load."""
    try:
        names: dict[str, object] = object.__getattribute__(sys.modules.get(module), "__dict__")
    except AttributeError:
        return {}
    return names
