"""The node pack for ComfyUI's registry. `make comfyui` puts the package itself in `bundled`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent / "bundled"))

from diffsamp.comfyui import NODE_CLASS_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS"]
