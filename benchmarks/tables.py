"""Prints the time and memory of reading large CSV files: python benchmarks/tables.py. Linux only."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

SHAPES = (
    (1_000_000, 9, "decimals"),
    (1_000_000, 9, "untidy"),
    (1_000_000, 42, "digits"),
    (100, 4_000, "decimals"),
    (100, 40_000, "decimals"),
)


def write_model(path: Path, columns: int) -> None:
    proto = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 18]> g (float[n, {columns}] x) => (float[n, 3] y) {{ y = MatMul(x, w) }}'
    )
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((columns, 3), np.float32), "w"))
    onnx.save(proto, path)


def lines(rows: int, columns: int, kind: str) -> Iterator[str]:
    """An untidy table has a name for each row, semicolons, decimal commas, and words for the labels."""
    untidy = kind == "untidy"
    random, labels = np.random.default_rng(0), ("año", "niño", "señal") if untidy else "012"
    for row in range(-1, rows):
        values, spec = (
            (random.integers(10, size=columns), "d") if kind == "digits" else (random.normal(size=columns), ".6f")
        )
        numbers = [f"x_{i}" if row < 0 else format(value, spec) for i, value in enumerate(values.tolist())]
        cells = [*numbers, "label" if row < 0 else labels[row % 3]]
        yield (";".join([f"item {row}", *cells]).replace(".", ",") if untidy else ",".join(cells)) + "\n"


def train(folder: Path) -> None:
    """Runs in a process of its own. The batches are large, so that reading is nearly all of the time."""
    import rewriter.training.loop  # noqa: F401
    from rewriter.cli import main

    start, flags = time.process_time(), "--loss-fn cross_entropy --epochs 1 --batch-size 4096 --threads 1"
    assert not main(["train", str(folder / "m.onnx"), "--data", str(folder / "d.csv"), *flags.split()])
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
    print(json.dumps([time.process_time() - start, peak * 1024 / 1e6]))


def measure(rows: int, columns: int, kind: str = "decimals") -> tuple[float, float, float]:
    """The file's megabytes, and the seconds and peak megabytes of one epoch on it."""
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name, "m.onnx"), columns)
        with Path(name, "d.csv").open("w", encoding="cp1252" if kind == "untidy" else "utf-8") as stream:
            stream.writelines(lines(rows, columns, kind))
        done = subprocess.run([sys.executable, __file__, name], stdout=subprocess.PIPE, text=True, check=True)
        seconds, peak = json.loads(done.stdout.splitlines()[-1])
        return Path(name, "d.csv").stat().st_size / 1e6, seconds, peak


def report() -> None:
    *_, floor = measure(10, 9)
    print(f"Start-up takes {floor:.0f} MB.\n\n| Table | File | Time | Memory above start-up |\n|---|---|---|---|")
    for shape in SHAPES:
        size, seconds, peak = measure(*shape)
        name = f"{shape[0]:,} rows of {shape[1]:,} numbers, {shape[2]}"
        print(f"| {name} | {size:.0f} MB | {seconds:.1f} s | {peak - floor:.0f} MB |", flush=True)


if __name__ == "__main__":
    train(Path(sys.argv[1])) if sys.argv[1:] else report()
