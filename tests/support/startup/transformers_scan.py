"""Caches transformers' scan of its own `models` folder.

At every import, transformers reads some 3,000 files to learn which names they export. That takes a third of a second,
and the tests import it in hundreds of processes.
"""

import os
import sys


def cache_scan(import_utils):
    # These imports are here so that the many processes without transformers don't pay for them.
    import pickle
    from pathlib import Path

    scan = import_utils.create_import_structure_from_path
    models = Path(import_utils.__file__).parents[1] / "models"
    file = models / "__pycache__" / f"import-structure-{sys.modules['transformers'].__version__}.pickle"

    def cached_scan(path):
        if Path(path) not in (models, models / "__init__.py") or not os.access(models, os.W_OK):
            return scan(path)
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            temporary = file.with_name(os.urandom(8).hex())
            temporary.write_bytes(pickle.dumps(scan(path)))
            temporary.rename(file)
        return pickle.loads(file.read_bytes())

    import_utils.create_import_structure_from_path = cached_scan


class CachedScanFinder:
    """Calls `cache_scan` as soon as the module that scans has been imported."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "transformers.utils.import_utils":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            cache_scan(module)

        spec.loader.exec_module = execute_and_patch
        return spec
