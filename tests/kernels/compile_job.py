"""Compiles every kernel for one GPU, and prints the inexact instructions of each operation as JSON.

It is a program of its own because a process that interprets Triton cannot also compile it.
"""

import json
import re
import sys

from gpueval.ops.backend import all_operations

INEXACT = re.compile(r"\b(?:div\.full|\w+\.approx|fma|mad)\.[\w.]*f(?:16|32|64)\b")

if __name__ == "__main__":
    report = {}
    for operation in all_operations():
        variants = operation.compile(int(sys.argv[1]))
        assert variants and all(variant.asm["cubin"] for variant in variants), operation.name
        report[operation.name] = sorted({word for variant in variants for word in INEXACT.findall(variant.asm["ptx"])})
    print(json.dumps(report))
