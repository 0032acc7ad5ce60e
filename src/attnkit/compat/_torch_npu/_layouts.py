"""torch_npu's layouts, as views in those of `flash_attn`."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.compat._torch_npu._arguments import check_choice, wrong_shape


class Axes(NamedTuple):
    """An order of axes, in which H stands for N and D together."""

    name: str
    native: str
    """The layout in which `flash_attn` sees such a tensor."""
    to_native: tuple[int, ...] | None
    from_native: tuple[int, ...] | None

    @staticmethod
    def of(name: str, native: str) -> "Axes":
        split = name.replace("H", "ND")
        if split == native:
            return Axes(name, native, None, None)
        return Axes(name, native, tuple(map(split.index, native)), tuple(map(native.index, split)))

    def view(self, argument: str, tensor: Tensor, heads: int) -> Tensor:
        """Also checks the count of heads, which every operator is told."""
        shape, flat = tensor.shape, self.name[-1] == "H"
        if (
            len(shape) != len(self.name)
            or heads < 1
            or (shape[-1] % heads if flat else shape[self.name.index("N")] != heads)
        ):
            raise wrong_shape(argument, tensor, f"({', '.join(self.name)}) with {heads} heads")
        tensor = torch.unflatten(tensor, -1, (heads, -1)) if flat else tensor
        return tensor.permute(self.to_native) if self.to_native else tensor

    def result(self, out: Tensor) -> Tensor:
        out = out.permute(self.from_native).contiguous() if self.from_native else out
        return out.flatten(-2) if self.name[-1] == "H" else out


class Layout(NamedTuple):
    inputs: Axes
    output: Axes


def _layouts(*names: str) -> dict[str, Layout]:
    """`X_Y` has inputs in X and its result in Y."""
    layouts = {}
    for name in names:
        inputs, output = name.split("_")[0], name.split("_")[-1]
        native = "TND" if "T" in inputs else "BNSD" if inputs == "BNSD" else "BSND"
        layouts[name] = Layout(Axes.of(inputs, native), Axes.of(output, native))
    return layouts


INFERENCE = _layouts(
    *("BSH", "BSND", "BNSD", "TND", "NTD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)
TRAINING = _layouts("BSH", "SBH", "BSND", "BNSD", "TND")
PACKED = INFERENCE["TND"].inputs
ROWS_FIRST = Axes("BSND", "PA_BBND", None, None)
_PAGES = {
    3: Axes("BSH", "PA_BBND", None, None),
    4: Axes("BNSD", "PA_BNBD", None, None),
    5: Axes("BNGSD", "PA_NZ", None, None),
}


def layout_named(input_layout: str, layouts: dict[str, Layout]) -> Layout:
    if not isinstance(input_layout, str) or input_layout not in layouts:
        check_choice("input_layout", input_layout, layouts)
    return layouts[input_layout]


def page_axes(name: str, cache: Tensor) -> Axes:
    """A paged cache's rank tells its layout. B counts the pages, and S their rows."""
    if (axes := _PAGES.get(cache.dim())) is None:
        raise wrong_shape(name, cache, "(pages, rows, H), (pages, N, rows, D) or (pages, N, D / w, rows, w)")
    return axes


def nz_width(cache: Tensor) -> int:
    return 32 if cache.element_size() == 1 else 16
