"""Runs at the start of every Python process that a test starts, because conftest.py puts its folder on PYTHONPATH."""

import gc
import os
import sys

from transformers_scan import CachedScanFinder

sys.meta_path.insert(0, CachedScanFinder)

# With the default of 700, the collector takes a third of the time of importing vLLM or Ray.
gc.set_threshold(1_000_000)
frozen_modules = 0


def freeze_imports(phase, info):
    """Hides the objects of large imports from the collector, just before a full collection would scan them.

    vLLM collects several times as it starts, and SGLang after every weight update. Each scan takes half a second.
    """
    global frozen_modules
    if phase == "start" and info["generation"] == 2 and len(sys.modules) > frozen_modules + 500:
        frozen_modules = len(sys.modules)
        gc.freeze()


gc.callbacks.append(freeze_imports)


class StubTrainerFinder:
    """Makes the two modules through which the trainer imports torch resolve to `stub_trainer.py`."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("trainer.build", "trainer.backends.launch"):
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, os.environ["BATON_TESTS_STUB_TRAINER"])


if "BATON_TESTS_STUB_TRAINER" in os.environ:
    sys.meta_path.insert(0, StubTrainerFinder)
