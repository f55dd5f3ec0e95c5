"""Files in the user's cache folder, each about one device and driver. None of them is needed."""

import tempfile
from pathlib import Path

import platformdirs

from ternkit_vulkan._gpus import Gpu


def saved_path(gpu: Gpu, ending: str) -> Path:
    return platformdirs.user_cache_path("ternkit") / f"vulkan-{gpu.driver}.{ending}"


def save(path: Path, data: bytes) -> None:
    """Writes a file whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        whole = Path(folder, path.name)
        whole.write_bytes(data)
        whole.replace(path)
