"""Building a model from its name."""

import contextlib
import inspect
import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from gpueval.default_device import shielded, unshielded
from gpueval.engine.checkpoints import class_count, load_weights, read_weights
from gpueval.engine.models import CLASS_NAMES, set_mode
from gpueval.errors import GpuevalWarning, ModelError, OptionError, require_choice
from gpueval.files import PathLike, read_lines
from gpueval.networks.pysot_config import read_config
from gpueval.networks.siamrpn import SiamRPN
from gpueval.networks.ssd300 import SSD300
from gpueval.options import import_object

# Where `load_model` leaves the processor that came with the weights.
PROCESSOR = "_gpueval_processor"

Config = Mapping[str, Any] | PathLike


@shielded()
def load_model(name: str, checkpoint: PathLike | None = None, config: Config | None = None) -> Any:
    """Build a model, load its checkpoint strictly, and return it in eval mode.

    `name` is "ssd300", "siamrpn", "torchvision:NAME", "hf:NAME" or "package.module:factory". `config` holds
    keyword arguments for whatever builds the model, as a mapping or a JSON file. For "siamrpn" it is pysot's
    YAML file, by default the `config.yaml` beside the checkpoint.
    """
    path = None if checkpoint is None else Path(checkpoint).expanduser()
    family, _, member = name.partition(":")
    if name == "ssd300":
        model = _ssd300(path, _settings(config))
    elif name == "siamrpn":
        model = _siamrpn(path, config)
    elif family == "torchvision":
        model = _torchvision(member, path, _settings(config))
    elif family == "hf":
        model = _with_weights(_huggingface(member, _settings(config)), path)
    elif member:
        with unshielded():
            model = _call(import_object(name), name, _settings(config))
        model = _with_weights(model, path)
    else:
        raise OptionError(
            f"Unknown model {name!r}. Choose from: ssd300, siamrpn, torchvision:NAME, hf:NAME, package.module:factory."
        )
    if isinstance(model, nn.Module):
        set_mode(model, training=False)
    return model


def _settings(config: Config | None) -> dict[str, Any]:
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    try:
        settings = json.loads("\n".join(read_lines(Path(config).expanduser())))
    except json.JSONDecodeError as error:
        raise OptionError(f"{config} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise OptionError(f"{config} must hold a JSON object of keyword arguments.")
    return settings


def _call(build: Callable[..., object], name: str, settings: dict[str, object]) -> Any:
    try:
        with contextlib.suppress(ValueError):  # a compiled function, such as OpenCV's, has no signature
            inspect.signature(build).bind(**settings)
    except TypeError as error:
        raise OptionError(f"Cannot build {name} from the config {settings}: {error}.") from None
    return build(**settings)


def _with_weights(model: object, path: Path | None) -> Any:
    if path is not None:
        if not isinstance(model, nn.Module):
            raise ModelError(f"A checkpoint needs a torch.nn.Module to load into, not a {type(model).__name__}.")
        load_weights(model, read_weights(path), path)
    return model


def _fitted(
    build: Callable[..., object], name: str, settings: dict[str, object], usual_classes: int, path: Path
) -> Any:
    """Build for as many classes as the checkpoint has, unless the config says how many."""
    weights, model = read_weights(path), _call(build, name, settings)
    if "num_classes" not in settings and (count := class_count(model, usual_classes, weights)) != usual_classes:
        model = build(**settings, num_classes=count)
    load_weights(model, weights, path)
    return model


def _ssd300(path: Path | None, settings: dict[str, object]) -> Any:
    if path is not None:
        return _fitted(SSD300, "ssd300", settings, 21, path)
    warnings.warn("ssd300 has random weights, because no checkpoint was given.", GpuevalWarning, stacklevel=3)
    return _call(SSD300, "ssd300", settings)


def _siamrpn(path: Path | None, config: Config | None) -> Any:
    if config is None:
        if path is None or not (path.parent / "config.yaml").is_file():
            raise OptionError("siamrpn is built from pysot's config.yaml. Pass that file as config (--config).")
        config = path.parent / "config.yaml"
    model = SiamRPN(read_config(config))
    if path is None:
        warnings.warn("siamrpn has random weights, because no checkpoint was given.", GpuevalWarning, stacklevel=3)
    return _with_weights(model, path)


def _torchvision(name: str, path: Path | None, settings: dict[str, object]) -> Any:
    from torchvision import models

    require_choice("torchvision detector", name, models.list_models(models.detection))
    build, published = models.get_model_builder(name), models.get_model_weights(name)
    coco_names = published["DEFAULT"].meta["categories"]
    if path is not None:
        model = _fitted(build, name, {"weights": None, "weights_backbone": None} | settings, len(coco_names), path)
    else:
        try:
            model = _call(build, name, {"weights": "DEFAULT", "weights_backbone": None} | settings)
        except OSError as error:
            raise ModelError(f"Cannot download the weights of {name}: {error}. Pass a checkpoint file.") from error
        except (KeyError, ValueError) as error:
            raise OptionError(f"Cannot build {name} from the config {settings}: {error}.") from error
    if any(value.ndim and len(value) % 91 == 0 for value in model.state_dict().values()):
        setattr(model, CLASS_NAMES, coco_names)
    return model


def _huggingface(name: str, settings: dict[str, object]) -> Any:
    try:
        from transformers import AutoModelForObjectDetection
    except ImportError as error:
        raise ModelError("Hugging Face models need the hf extra: pip install transformers timm") from error
    try:
        model = AutoModelForObjectDetection.from_pretrained(name, **settings)
    except (OSError, ValueError, ImportError) as error:
        raise ModelError(f"Cannot load {name!r} as a Hugging Face object detector: {error}") from error
    source = {key: settings[key] for key in ("revision", "cache_dir", "token", "local_files_only") if key in settings}
    setattr(model, PROCESSOR, load_processor(name, **source))
    return model


def load_processor(name: str, **settings: object) -> object:
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(name, **settings)
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot load the image processor of {name!r}: {error} Pass processor=.") from error
