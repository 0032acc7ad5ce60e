"""torch_npu's layouts, as views in those of `flash_attn`."""

from typing import NamedTuple

from torch import Tensor

from attnkit.compat._torch_npu._arguments import check_choice, wrong_shape


class Axes:
    """An order of axes, in which H stands for N and D together, and the layout in which `flash_attn` sees it."""

    def __init__(self, name: str, native: str) -> None:
        self.name, self.native, self._rank, self._flat = name, native, len(name), name[-1] == "H"
        split = name.replace("H", "ND")
        self.head_axis, self._permuted = split.index("N"), split != native and not native.startswith("PA_")
        if self._permuted:
            self._to_native, self._from_native = tuple(map(split.index, native)), tuple(map(native.index, split))

    def view(self, argument: str, tensor: Tensor, heads: int) -> Tensor:
        """Also checks the count of heads, which every operator is told."""
        shape, axis = tensor.shape, self.head_axis
        if len(shape) != self._rank or heads < 1 or (shape[axis] % heads if self._flat else shape[axis] != heads):
            raise wrong_shape(argument, tensor, f"({', '.join(self.name)}) with {heads} heads")
        if self._flat:
            tensor = tensor.view(shape[0], shape[1], heads, shape[2] // heads)
        return tensor.permute(self._to_native) if self._permuted else tensor

    def result(self, out: Tensor) -> Tensor:
        out = out.permute(self._from_native).contiguous() if self._permuted else out
        return out.flatten(-2) if self._flat else out


class _Unbatched(Axes):
    """NSD: one sequence, without a batch axis."""

    def __init__(self) -> None:
        super().__init__("NSD", "NSD")
        self.native = "BNSD"

    def view(self, argument: str, tensor: Tensor, heads: int) -> Tensor:
        return super().view(argument, tensor, heads)[None]

    def result(self, out: Tensor) -> Tensor:
        return out[0]


class Layout(NamedTuple):
    inputs: Axes
    output: Axes


def _layouts(*names: str) -> dict[str, Layout]:
    """`X_Y` has inputs in X and its result in Y."""
    layouts = {}
    for name in names:
        inputs, output = name.split("_")[0], name.split("_")[-1]
        native = "TND" if "T" in inputs else "BNSD" if inputs == "BNSD" else "BSND"
        layouts[name] = Layout(Axes(inputs, native), Axes(output, native))
    return layouts


INFERENCE = _layouts(
    *("BSH", "BSND", "BNSD", "TND", "NTD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)
INFERENCE["NSD"] = Layout(_Unbatched(), _Unbatched())
TRAINING = _layouts("BSH", "SBH", "BSND", "BNSD", "TND")
PACKED = INFERENCE["TND"].inputs
ROWS_FIRST = Axes("BSND", "PA_BBND")
FLAT_PAGES = Axes("BSH", "PA_BBND")
_PAGES = {3: FLAT_PAGES, 4: Axes("BNSD", "PA_BNBD"), 5: Axes("BNGSD", "PA_NZ")}


def layout_named(input_layout: str, layouts: dict[str, Layout]) -> Layout:
    if not isinstance(input_layout, str) or input_layout not in layouts:
        check_choice("input_layout", input_layout, layouts)
    return layouts[input_layout]


def page_axes(name: str, cache: Tensor) -> Axes:
    """A paged cache's rank tells its layout. B counts the pages, and S their rows."""
    if (axes := _PAGES.get(cache.dim())) is None:
        raise wrong_shape(name, cache, "(pages, rows, H), (pages, N, rows, D) or (pages, N, D / w, rows, w)")
    return axes
