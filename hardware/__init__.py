"""The platforms by name. This package is the only code that names a vendor, and it loads torch late."""

from hardware.ascend import Ascend
from hardware.cpu import Cpu
from hardware.cuda import Cuda
from hardware.platform import Platform

__all__ = ["DEFAULT_ACCELERATOR", "HOST", "PLATFORMS", "Platform", "detect_platform"]

HOST: Platform = Cpu()
PLATFORMS: dict[str, Platform] = {platform.name: platform for platform in (Cuda(), Ascend(), HOST)}
DEFAULT_ACCELERATOR = Cuda.name


def detect_platform() -> Platform:
    """The first platform of which torch sees a device; the host always has one."""
    return next(platform for platform in PLATFORMS.values() if platform.device_count() > 0)
