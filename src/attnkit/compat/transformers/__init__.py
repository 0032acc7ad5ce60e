"""Running transformers models on attnkit.

`patch(model)` does all that attnkit can. Importing this package is enough for `attn_implementation="attnkit"`, which
changes the attention alone. Both leave what attnkit cannot serve to the code that they replaced, and say so.

Example:
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    attnkit.compat.transformers.patch(model)
"""

from attnkit.compat.transformers import versions
from attnkit.compat.transformers.report import Report

if versions.is_supported():
    from attnkit.compat.transformers import registration, released
    from attnkit.compat.transformers.patching import patch, unpatch

    registration.register()
    released.keep_loadable()
else:
    from attnkit.compat.transformers.versions import patch, unpatch

__all__ = ["Report", "patch", "unpatch"]

Report.__module__ = patch.__module__ = unpatch.__module__ = __name__  # which is what a pickle names
