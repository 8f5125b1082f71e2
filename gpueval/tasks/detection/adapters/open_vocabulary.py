"""Hugging Face's open-vocabulary detectors, prompted with the names of the classes."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpueval.engine.building import reads_text
from gpueval.engine.models import module_of
from gpueval.errors import ModelError
from gpueval.ops.groups import best_places
from gpueval.tasks.detection.adapters.base import Size, Wanted
from gpueval.tasks.detection.adapters.huggingface import HuggingFaceDetector, is_huggingface
from gpueval.tasks.detection.options import Detection
from gpueval.tasks.labels import names_by_label


class _Prompt(NamedTuple):
    inputs: dict[str, Tensor]  # for one image
    labels: Tensor
    tokens: Tensor | None = None  # [tokens, labels]: each name's own, summing to 1


class OpenVocabularyDetector(HuggingFaceDetector):
    """OWL-ViT and OWLv2 give a box its best class. Grounding DINO scores a class by the mean over its tokens."""

    name = "open-vocabulary"
    defaults: Mapping[str, Any] = {"max_per_image": 300}

    def __init__(self, model: Any, hooks: Detection, backend: str, wanted: Wanted | None = None) -> None:
        super().__init__(model, hooks, backend, wanted)
        config: Any = getattr(module_of(model), "config", None)
        if not hasattr(self.processor, "tokenizer"):
            raise ModelError("An open-vocabulary detector needs a tokenizer too. Pass its whole processor=.")
        self.classes = self.wanted.classes or self.wanted.categories
        names = {label: name.replace("_", " ").lower() for label, name in names_by_label(self.classes).items() if name}
        if (family := str(config.model_type)).endswith("grounding-dino"):
            prompts = list(_captions(self.processor.tokenizer, names, config.max_text_len))
        elif family.startswith("owl"):
            inputs = self.processor(text=list(names.values()), return_tensors="pt", truncation=True)
            prompts = [_Prompt(dict(inputs), torch.tensor(list(names)))]
        else:
            raise ModelError(f"gpueval cannot prompt {family}. Pass preprocess= with the text, and decode=.")
        self.prompts = tree_map_only(Tensor, lambda own: own.to(self.wanted.device), prompts)

    @staticmethod
    def recognises(model: Any, options: Detection) -> bool:
        has_steps = options.preprocess is not None or options.decode is not None
        return not has_steps and is_huggingface(model) and reads_text(getattr(module_of(model), "config", None))

    def run(self, stack: dict[str, Any]) -> Any:
        parts, images = [], len(stack["pixel_values"])
        for text, labels, tokens in self.prompts:
            output = self.model(**stack, **{name: own.repeat(images, 1) for name, own in text.items()})
            scores, boxes = output.logits.float().sigmoid(), output.pred_boxes.float()
            if tokens is None:
                scores, best = scores.max(2)
                parts.append(self._best(scores, labels[best], boxes))
            else:
                # In float64, which neither TF32 nor autocast rounds.
                scores = (scores[..., : len(tokens)].double() @ tokens).float().flatten(1)
                pairs = best_places(scores, self.settings["max_per_image"])
                chosen = boxes.take_along_dim(pairs[..., None] // len(labels), 1)
                parts.append((scores.gather(1, pairs), labels[pairs % len(labels)], chosen))
        return self._best(*(torch.cat(column, 1) for column in zip(*parts, strict=True)))

    def _best(self, scores: Tensor, labels: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        best = best_places(scores, self.settings["max_per_image"])
        return scores.gather(1, best), labels.gather(1, best), boxes.take_along_dim(best[..., None], 1)

    def decode(self, output: Any, sizes: list[Size]) -> Any:
        scores, labels, boxes = output
        # The processor knows how its padding relates the boxes to the image. These logits make it keep every one.
        every = SimpleNamespace(logits=torch.zeros_like(scores)[..., None], pred_boxes=boxes)
        scaled = self.image_processor.post_process_object_detection(every, threshold=0.0, target_sizes=sizes)
        return [own | {"scores": s, "labels": n} for own, s, n in zip(scaled, scores, labels, strict=True)]


def _captions(tokenizer: Any, names: Mapping[int, str], longest: int) -> Iterator[_Prompt]:
    """The names, each with a full stop, in as many captions as the text encoder's length demands."""
    texts = {label: name.replace(".", " ") for label, name in names.items()}  # a full stop would end the name
    lengths = {label: len(tokenizer.tokenize(text)) for label, text in texts.items()}
    groups: list[list[int]] = []
    used = longest
    for label, length in lengths.items():
        if used + length + 1 > longest:
            groups.append([])
            used = 2  # the tokens at both ends
        groups[-1].append(label)
        used += length + 1
    for labels in groups:
        inputs = tokenizer(" ".join(f"{texts[label]}." for label in labels), return_tensors="pt")
        tokens, start = torch.zeros(inputs["input_ids"].shape[1], len(labels), dtype=torch.float64), 1
        for column, label in enumerate(labels):
            tokens[start : start + lengths[label], column] = 1 / max(lengths[label], 1)
            start += lengths[label] + 1
        yield _Prompt(dict(inputs), torch.tensor(labels), tokens)
