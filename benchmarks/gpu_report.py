"""`python -m benchmarks.gpu_report`: every GPU proof and benchmark on this card, as one file to send us."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from benchmarks.cases import ARCHIVES

_CHECKOUT = Path(__file__).resolve().parents[1]


def _steps(figures: Path) -> dict[str, list[str]]:
    module = [sys.executable, "-m"]
    tests = [*module, "pytest", "-q", "-rs", "-p", "no:cacheprovider", "-m"]
    conformance = [sys.executable, str(ARCHIVES / "check.py"), "--device=cuda"]
    return {
        "doctor": [*module, "gpueval", "doctor", "--require-gpu"],
        "machine": [*module, "torch.utils.collect_env"],
        "tests": [*tests, "gpu and not hub"],
        "conformance-triton": [*conformance, "--backend=triton"],
        "conformance-torch": [*conformance, "--backend=torch"],
        "photographs": [*tests, "gpu and hub"],
        "sanitizer": ["compute-sanitizer", "--error-exitcode=1", *tests, "gpu", "tests/kernels/test_proofs.py"],
        "benchmarks": [*module, "benchmarks", "--device=cuda", f"--json={figures}"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"{', '.join(_steps(Path()))} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.zip"), help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - _steps(Path()).keys():
        parser.error(f"unknown step {', '.join(sorted(unknown))}")
    if arguments.out.exists() or not arguments.out.parent.is_dir():
        parser.error(f"{arguments.out} exists, or its folder does not; name another file with --out")
    path = os.pathsep.join(filter(None, [str(_CHECKOUT), os.environ.get("PYTHONPATH")]))
    environment, lines = os.environ | {"PYTHONPATH": path, "GPUEVAL_PHOTOGRAPHS": "32"}, []
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(arguments.out, "w", zipfile.ZIP_DEFLATED) as report:
        figures = Path(scratch, "gpu.json")
        for name, command in _steps(figures).items():
            if arguments.steps and name not in ("doctor", *arguments.steps):
                continue
            start, outcome = time.monotonic(), "skipped: it is not on this machine"
            if shutil.which(command[0]) and (not name.startswith("conformance") or ARCHIVES.is_dir()):
                done = subprocess.run(
                    command, cwd=_CHECKOUT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
                )
                report.writestr(f"{name}.txt", done.stdout)
                outcome = "FAILED" if done.returncode else "passed"
            lines.append(f"{name}: {outcome} ({time.monotonic() - start:.0f} s)")
            print(lines[-1], flush=True)
            if name == "doctor" and done.returncode == 2:  # no GPU, without which the tests would skip and so pass
                print(done.stdout.decode())
                arguments.out.unlink()
                return 2
        if figures.exists():
            report.write(figures, figures.name)
        report.writestr("summary.txt", "\n".join(lines) + "\n")
    print(f"Wrote {arguments.out}. Its logs name this machine's paths and packages.")
    return int(any("FAILED" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())
