"""From inputs to outputs. A `Translator` feeds any method with sets, files or arrays, and collects what it returns."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from stochflow import UserError, devices, formats
from stochflow.data import Domain, ImageSet, Split, arrays, concatenate, label_numbers
from stochflow.hashing import digest
from stochflow.run import Run
from stochflow.run.encoding import Codec
from stochflow.translate import classes, inputs, outputs, tiling
from stochflow.translate.options import InputOptions
from stochflow.translate.tiling import Noise, Output, Tiling


@dataclass(frozen=True)
class Translator:
    function: Callable[[Tensor, Tensor, Noise], Tensor]  # (images, their class labels, noise) -> translated images
    codec: Codec
    run: Run
    record: dict[str, Any]  # for sampling.json. It has the "method", "nfe" and "seed", and may have "reverse".
    period: int = 0  # the network's total stride in pixels, to which tiles align; 0 if the network is not local
    takes_labels: bool = True

    @property
    def sides(self) -> tuple[str, str]:
        return ("target", "source") if self.record.get("reverse") else ("source", "target")

    @property
    def domains(self) -> tuple[Domain, Domain]:
        """What the inputs are like, and what the outputs are."""
        start, end = self.sides
        return self.run.domains[start], self.run.domains[end]

    def arguments(self, batch: ImageSet, block: int | None = None) -> tuple[Tensor, Tensor, Noise]:
        """What the function is given for a batch. An item's label names the class that it is to become."""
        noise = tiling.noise_of_places(batch, self.record["seed"], self.codec.factor, block)
        return batch.pixels(), devices.send(label_numbers(batch, self.run.classes)), noise

    def batches(self, sources: ImageSet, block: int | None = None) -> Iterator[ImageSet]:
        """The translations of images of one size, under their own names."""
        dtype = self.domains[1].dtype
        for batch in sources.batches(devices.batch_size(sources.shape)):
            yield batch.holding(self.function(*self.arguments(batch, block)), dtype)

    def tiled(self, sources: ImageSet, layout: Tiling) -> Iterator[Output]:
        """The translations of images of any size. They are cut into overlapping tiles, whose results are joined."""
        return tiling.translate(sources, layout, lambda tiles: self.batches(tiles, layout.block), self.domains[1])

    def sources_of(self, split: Split, label: str | None = None) -> ImageSet:
        """A split's sources, each labelled with the class to become."""
        return classes.assign_to_split(split, label, self.record["seed"]) if self.takes_labels else split["source"]

    def preview(self, split: Split, limit: int) -> Split:
        """At most `limit` images from all over a split, with their translations added as "generated"."""
        split = {kind: images.spread(limit) for kind, images in split.items()}
        sources = self.sources_of(split)
        return split | {"source": sources, "generated": concatenate(self.batches(sources))}

    def plan(self, sources: ImageSet, options: InputOptions) -> tuple[ImageSet, Tiling]:
        """New images with the classes that they are to become, and the way to cut them."""
        start, end = self.domains
        label = classes.find_class(options.label, self.run.classes)
        layout = tiling.choose(start, self.period, self.codec.factor, options.scene)
        return classes.assign(sources, end.class_counts, label, self.record["seed"]), layout

    def arrays(self, images: Any, options: InputOptions) -> Any:
        """The translation of an array or a tensor, or of each in a list, in the same form."""
        is_list = isinstance(images, list | tuple)
        given = images if is_list else [images]
        if len(self.run.classes) > 1 and options.label is None:
            raise UserError(
                f"this flow has classes. Give the one to translate to as `label`: {', '.join(self.run.classes)}."
            )
        if not given:
            return []
        forms, sources, names = inputs.from_arrays(given, *self.domains, options)
        translated = {item.name: result for item, result in self.tiled(*self.plan(sources, options))}
        in_order, results = (translated[name] for name in names), []
        for array, form in zip(given, forms, strict=True):
            stack = outputs.stacked(in_order, len(form.images)) if form.is_stack else next(in_order)[None]
            results.append(arrays.pack(np.asarray(formats.with_nan(stack)), form, array))
        return results if is_list else results[0]

    def write_files(self, out: Path, sources: ImageSet, layout: Tiling, **record: Any) -> None:
        """Write an output folder with the translations of a user's files."""
        record, images = self.record | record, [(x.name, x.digest, x.label, x.size) for x in sources]
        job = digest(record, self.run.inputs, self.run.options, images, asdict(sources.recipe), layout)
        translate = partial(self.tiled, layout=layout)
        outputs.write_files(out, self.run.folder, record, sources, translate, self.domains[1], job)

    def write_split(self, out: Path, sources: ImageSet, held_out: Split, **record: Any) -> None:
        """Write an output folder with the translations of a held-out split's sources, and with that split."""
        generated = self.batches(sources)
        outputs.write_split(out, self.run.folder, self.record | record, sources, generated, self.domains[1], held_out)
