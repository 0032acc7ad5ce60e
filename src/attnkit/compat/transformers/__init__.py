"""Running transformers models on attnkit.

`patch(model)` does all that attnkit can. Importing this package is enough for `attn_implementation="attnkit"`, which
changes the attention alone. Both leave what attnkit cannot serve to the code that they replaced, and say so.

Example:
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    attnkit.compat.transformers.patch(model)
"""

import warnings

import transformers

from attnkit import literals
from attnkit.compat.modules.report import Report

_UNSUPPORTED = None

if (5, 27) <= tuple(map(int, transformers.__version__.split(".")[:2])) < (6, 0):
    from attnkit.compat.transformers import registration
    from attnkit.compat.transformers.patching import patch, unpatch

    registration.register()
else:
    _UNSUPPORTED = f"found transformers {transformers.__version__}, but patch works with 5.27 and later releases of 5.x"

    def patch(
        model: object,
        *,
        weights: literals.WeightDtype | None = None,
        precision: literals.Precision | None = None,
        kv_cache: literals.CacheDtype | None = None,
        skip_padding: bool | None = None,
    ) -> Report:
        """Warn that this version of transformers is not supported, and leave the model as it is."""
        warnings.warn(f"attnkit leaves the model as it is: {_UNSUPPORTED}", stacklevel=2)
        report = Report()
        report.left[f"model: {type(model).__name__} ({_UNSUPPORTED})"] += 1
        return report

    def unpatch(model: object) -> None:
        """Do nothing, as `patch` has changed nothing."""


__all__ = ["Report", "patch", "unpatch"]

Report.__module__ = patch.__module__ = unpatch.__module__ = __name__  # which is what a pickle names
