"""Published shapes with random weights, beside transformers; and what their caches take.

`--write FOLDER` only writes one, for the other benchmarks to take as their `--model`.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks import published_shapes, versus_transformers
from headrace.models.families import read_decoder
from headrace.ops.cpu.backend import CpuBackend
from headrace.step import BLOCK_TOKENS
from headrace.store import hub

# The workloads need some words, and any will do.
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_model(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    published_shapes.write_random(name, folder)
    for file in hub.fetch_description(_TOKENIZER).glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)


def print_cache(name: str, scratch: Path) -> None:
    """Of the whole model, in the default types."""
    published_shapes.write_config(name, scratch)
    backend, caches = CpuBackend(1, dtype="auto"), read_decoder(scratch).shape.caches
    growing = sum(backend.block_bytes(each) for each in caches if not each.window)
    states = sum(backend.block_bytes(each) for each in caches if each.kind == "recurrent")
    windows = sum(backend.block_bytes(c) * c.window for c in caches if c.kind != "recurrent")
    fixed = (states + windows / BLOCK_TOKENS) / 1e6
    print(f"{name}: {growing // BLOCK_TOKENS:,} bytes a token, and {fixed:.0f} MB a sequence")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=published_shapes.NAMES)
    parser.add_argument("--write", type=Path, metavar="FOLDER")
    parser.add_argument("--caches-only", action="store_true")
    versus_transformers.add_options(parser)
    arguments = parser.parse_args()
    if arguments.write:
        write_model(arguments.names[0], arguments.write)
        return
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            print_cache(name, Path(scratch))
            if not arguments.caches_only:
                write_model(name, Path(scratch))
                versus_transformers.compare(scratch, arguments)


if __name__ == "__main__":
    main()
