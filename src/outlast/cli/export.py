"""``outlast export``."""

import os
import warnings
from collections.abc import Callable
from typing import BinaryIO

from outlast.cli.parsing import Parser
from outlast.errors import UsageError


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="outlast export",
        description="Writes a checkpoint as one file, with whole tensors. Every byte is checked.",
    )
    parser.add_argument("path", metavar="PATH", help="a checkpoint, or a run: then its latest")
    parser.add_argument("file", metavar="FILE", help="ends in .safetensors (tensors) or .pt (all)")
    parser.add_argument("--field", help="only this field of the State, such as model")
    args = parser.parse_args(argv)

    from outlast.agent.logs import console
    from outlast.checkpoints import export
    from outlast.checkpoints.lookup import read_latest
    from outlast.checkpoints.manifest import MANIFEST, CheckpointReader

    write: Callable[[export.WholeTensors, BinaryIO, str | None], None] = export.write_safetensors
    if args.file.endswith((".pt", ".pth")):
        try:
            from outlast.worker.snapshot.torch_file import write_pt as write
        except ImportError as error:
            needed = error.name or "torch"
            raise UsageError(f"a .pt file needs {needed}; a .safetensors file does not") from None
    elif not args.file.endswith(".safetensors"):
        raise UsageError(f"{args.file} must end in .safetensors or .pt")
    if os.path.exists(os.path.join(os.path.dirname(args.file), MANIFEST)):
        raise UsageError(f"{args.file} is inside a checkpoint, which must stay as it is")

    def convert(reader: CheckpointReader) -> str:
        tensors = export.WholeTensors(reader)
        if args.field is not None:
            tensors.require(args.field)
        with export.replacing(args.file) as file:
            write(tensors, file, args.field)
        return reader.manifest.name

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        name = read_latest(args.path, convert)
    for warning in caught:
        console.write(2, console.line(f"WARNING: {warning.message}"))
    size_mib = os.path.getsize(args.file) / 2**20
    console.write(1, console.line(f"wrote {name} to {args.file} ({size_mib:.1f} MiB)"))
    return 0
