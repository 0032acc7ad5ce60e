"""`attnkit run` puts this folder on PYTHONPATH, so every Python that the program starts runs this, however old."""

import os
import sys

if sys.version_info >= (3, 10) and "ATTNKIT_RUN" in os.environ:
    import _attnkit_child  # type: ignore[import-not-found]

    sys.meta_path.insert(0, _attnkit_child.LazySetUp(os.environ["ATTNKIT_RUN"]))

# Give way to the sitecustomize that this one hides. If there is none, `site` expects the ImportError.
sys.path.remove(os.path.dirname(__file__))
this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
