"""The usual reasons why a machine cannot run an evaluation, each as one message with its fix."""

import re
import shutil
from importlib import metadata
from pathlib import Path

import torch

SHARED_MEMORY = Path("/dev/shm")
AMPLE_SHARED_BYTES = 1 << 30
MORE_SHARED_MEMORY = "Start Docker with --shm-size=8g or --ipc=host."


def built_for() -> list[str]:
    """The GPU architectures in this torch build. Unlike `torch.cuda.get_arch_list`, it needs no GPU."""
    flags = torch._C._cuda_getArchFlags() if torch.version.cuda else None
    return (flags or "").split()


def missing_code(capability: int) -> str | None:
    """Why this torch build cannot run on a card of a compute capability such as 61, if it cannot."""
    found = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built_for()))]
    # Machine code serves later cards of its own generation; PTX ("compute") serves all later ones.
    if any(number <= capability and (kind == "compute" or number // 10 == capability // 10) for kind, number in found):
        return None
    fix = "torch==2.7.1 torchvision==0.22.1" if capability < 75 else "--upgrade torch torchvision"
    has = f"only for {', '.join(built_for())}" if found else "nor for any GPU"
    return f"torch {torch.__version__} has no code for sm_{capability}, {has}. Run: pip install {fix}"


def capability_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def missing_bfloat16(capability: int) -> str | None:
    if capability >= 70:
        return None
    return (
        f"An sm_{capability} card has no bfloat16, and its float16 is slow. "
        "Leave autocast off, and convert the model with .float()."
    )


def opencv_clash() -> str | None:
    """OpenCV's packages all install `cv2`, over each other's files."""
    names = {str(package.metadata["Name"]).lower().replace("_", "-") for package in metadata.distributions()}
    found = sorted(name for name in names if re.fullmatch(r"opencv(-contrib)?-python(-headless)?", name))
    if len(found) < 2:
        return None
    return f"Several OpenCV packages overwrite each other. Run: pip uninstall {' '.join(found)}, and install one again."


def free_shared_bytes() -> int:
    """Loader workers hand their batches over through shared memory, of which Docker gives 64 MB by default."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else AMPLE_SHARED_BYTES
