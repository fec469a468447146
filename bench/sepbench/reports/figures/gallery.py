"""A picture of adversarial examples: a column for each, with its original above and the change below."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from sepbench.reports.figures import style
from sepbench.reports.figures.panels import caption
from sepbench.reports.folders.examples import Example

_ACROSS = 8


def gallery(examples: Sequence[Example], title: str) -> bytes:
    """Of examples that are images. Each change is stretched to full contrast: red is brighter, and blue darker."""
    across, bands = min(len(examples), _ACROSS), -(-len(examples) // _ACROSS)
    with style.styled():
        figure = Figure(figsize=(max(1.3 * across + 0.4, 6), 4.3 * bands + 0.4))
        figure.suptitle(caption(title, 120), wrap=True)
        grid = figure.add_gridspec(3 * bands, across)
        for i, example in enumerate(examples):
            assert example.images is not None and example.difference is not None
            band, column = divmod(i, across)
            axes = [figure.add_subplot(grid[3 * band + row, column]) for row in range(3)]
            answer = example.answer and f"answer: {example.answer}"
            titles = (f"row {example.index}: {example.label}", answer, f"size {example.distance:.3g}")
            for ax, name, text in zip(axes, ("original", "adversarial", "change"), titles, strict=True):
                ax.set(xticks=(), yticks=(), ylabel=name if column == 0 else "")
                ax.set_title(caption(text, 22), fontsize=8, pad=2)
                ax.spines[:].set(visible=True, color=style.FLOOR, linewidth=0.5)
            for ax, image in zip(axes, example.images, strict=False):
                ax.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            if example.difference.ndim == 3:
                axes[2].imshow((1 + example.difference) / 2, interpolation="nearest")
            else:
                axes[2].imshow(example.difference, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
        return style.saved(figure, "png")
