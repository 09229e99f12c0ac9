"""From stored values to a label image's values or a mask's. What only says how they are displayed is set aside."""

from collections.abc import Iterable

import numpy as np

from gpuclassify.images.base.channels import Component, components_of, invert_values, look_up, native_type
from gpuclassify.images.base.stored import Header, Unreadable


class LabelValues:
    """Which stored components to read, and how they give one value a pixel. Guesses are added to the notices.

    A mask's value is 1 where it is inside, and otherwise 0.
    """

    channels = 1

    def __init__(self, header: Header, axes: str, is_mask: bool) -> None:
        self._header = header
        self._is_mask = is_mask
        self._stored_type = native_type(header)

        self.components, self._rgb, alpha_samples = components_of(header, axes)
        self._colour_count = len(self.components)
        self.has_opacity = bool(alpha_samples)
        self.components += [Component(0, sample, "") for sample in alpha_samples[:1]]
        self._by_opacity_alone = False
        self.alpha: list[Component] = []
        """Empty, since a transparent pixel has the value 0."""

        self._table = self._palette_values()
        self._inverted = header.min_is_white and not header.display_only
        if self._inverted:
            header.notices.append("it is stored min-is-white, and is read as it is shown: black is 0")
        if header.lossy:
            raise Unreadable(
                "it is a JPEG, whose compression changes the values near every edge: save the original as PNG or TIFF"
            )
        if header.label_zero:
            header.recorded["reading"] = "signed bytes count from -128"

        self.dtype: np.dtype
        if is_mask:
            self.dtype = np.dtype(np.uint8)
        elif self._table is not None:
            self.dtype = self._table.dtype
        elif header.label_zero:
            self.dtype = np.dtype(np.uint8)
        else:
            self.dtype = self._stored_type

    def _palette_values(self) -> np.ndarray | None:
        """The value of each index, as (1, entries), or None if the indices are the values."""
        palette = self._header.palette
        if palette is None or self._header.display_only:
            return None
        if (palette == palette[0]).all():  # Programs that shrink grey pictures put their greys in any order.
            if self._is_mask and palette[0, 0]:
                self._header.notices.append("its palette's greys are read, not its indices: black is outside")
            return palette[:1]

        coloured = palette.max(0) > 0
        if not self._is_mask or not coloured[0]:
            return None

        # Index 0 is not black. Black is still the outside if it is a real entry, and not just padding at the end.
        unpadded = np.trim_zeros(coloured, "b")
        has_black_entry = not unpadded.all() or len(coloured) == len(unpadded) + 1
        if has_black_entry:
            self._header.notices.append("its palette's colours are read, not its indices: black is outside")
            return coloured[np.newaxis]
        self._header.notices.append(f"its palette's index 0, shown as RGB {palette[:, 0].tolist()}, is outside")
        return None

    def judge_opacity(self, parts: Iterable[np.ndarray]) -> None:
        """Settle what the alpha channel means, from as many parts of the stored components as it takes."""
        any_shown = False
        any_hidden = False
        for pixels in parts:
            shown = pixels[-1] != 0
            values = self._values(pixels[:-1].astype(self._stored_type))[0]
            if (values[shown] != 0).any():
                return
            any_shown = any_shown or bool(shown.any())
            any_hidden = any_hidden or not shown.all()

        if not any_shown:  # Some programs leave the channel empty.
            self.has_opacity = False
            self.components = self.components[:-1]
        elif any_hidden and self._is_mask:
            self._by_opacity_alone = True
            self._header.notices.append("it is black on a transparent background: what is painted is inside")

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Contiguous (1, ..., y, x), from the stored (component, ..., y, x), which may be overwritten."""
        pixels = pixels.astype(self._stored_type, copy=False)
        values = pixels[-1:] != 0 if self._by_opacity_alone else self._values(pixels[: self._colour_count])
        if self.has_opacity:
            values[pixels[-1:] == 0] = 0
        return np.ascontiguousarray(values, self.dtype)

    def _values(self, pixels: np.ndarray) -> np.ndarray:
        """One value for each pixel, from the components without alpha."""
        if self._header.label_zero:
            pixels = pixels.astype(np.int16) - self._header.label_zero
        if self._table is not None:
            pixels = look_up(self._table, pixels)
        if self._inverted:
            pixels = invert_values(self._header, pixels)
        if self._is_mask:
            pixels = (pixels != 0) & ~np.isnan(pixels)  # ImageJ's thresholds can leave NaN as the background.
            if self._rgb:
                return pixels.any(0, keepdims=True)
        if len(pixels) > 1 and (pixels != pixels[0]).any():
            if self._rgb:
                raise Unreadable("it is in true colour, but labels must be grey values or a palette's indices")
            raise Unreadable(f"its {len(pixels)} channels differ: save the one that is meant as an image of its own")
        return pixels[:1]
