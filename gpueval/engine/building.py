"""Building a model from its name."""

import contextlib
import inspect
import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from gpueval.default_device import shielded, unshielded
from gpueval.engine.checkpoints import Checkpoint, class_count
from gpueval.engine.exported import SUFFIXES, load_exported
from gpueval.engine.models import CLASS_NAMES, set_mode
from gpueval.errors import GpuevalWarning, ModelError, OptionError, require_choice
from gpueval.files import PathLike, read_lines
from gpueval.networks.pysot_config import read_config
from gpueval.networks.siamrpn import SiamRPN
from gpueval.networks.ssd import SSD300, SSD512
from gpueval.options import import_object

# Where `load_model` leaves the processor that came with the weights.
PROCESSOR = "_gpueval_processor"

Config = Mapping[str, Any] | PathLike


_SSDS = {"ssd300": SSD300, "ssd512": SSD512}
_SOURCE = ("revision", "cache_dir", "token", "local_files_only", "trust_remote_code")  # of Hugging Face's files


@shielded()
def load_model(
    name: PathLike,
    checkpoint: PathLike | None = None,
    config: Config | None = None,
    *,
    checkpoint_key: str | None = None,
    allow_pickle: bool = False,
) -> Any:
    """Build a model, load its checkpoint strictly, and return it in eval mode.

    Args:
        name: "ssd300", "ssd512", "siamrpn", "torchvision:NAME", "hf:NAME", "ultralytics:FILE",
            "package.module:factory", or a file of ONNX, TorchScript or `torch.export`.
        checkpoint: a file of `torch.save` or safetensors.
        config: keyword arguments for whatever builds the model, as a mapping or a JSON file. For "siamrpn" it is
            pysot's YAML file, by default the `config.yaml` beside the checkpoint.
        checkpoint_key: which weights to take from a file with several sets, such as "ema".
        allow_pickle: unpickle whatever the checkpoint holds. That can run its code, so only for a file you trust.
    """
    name = os.fspath(name)
    if checkpoint is None and checkpoint_key is not None:
        raise OptionError("checkpoint_key needs a checkpoint.")
    weights = None if checkpoint is None else Checkpoint(Path(checkpoint).expanduser(), checkpoint_key, allow_pickle)
    family, _, member = name.partition(":")
    if name in _SSDS:
        model = _ssd(name, weights, _settings(config))
    elif name == "siamrpn":
        model = _siamrpn(weights, config)
    elif family == "torchvision":
        model = _torchvision(member, weights, _settings(config))
    elif family == "hf":
        model = _with_renamed_weights(_huggingface(member, _settings(config)), weights)
    elif family == "ultralytics" and not member.isidentifier():
        model = _ultralytics(member, weights, _settings(config))
    elif name.lower().endswith(SUFFIXES):
        if weights is not None or config is not None:
            raise OptionError(f"{name} is taken for an exported model, which needs no checkpoint or config.")
        model = load_exported(Path(name).expanduser())
    elif member:
        with unshielded():
            model = _call(import_object(name), name, _settings(config))
        model = _with_weights(model, weights)
    else:
        raise OptionError(
            f"Unknown model {name!r}. Choose from: ssd300, ssd512, siamrpn, torchvision:NAME, hf:NAME, "
            "ultralytics:FILE, package.module:factory, or a file of ONNX, TorchScript or torch.export."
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


def _with_weights(model: object, checkpoint: Checkpoint | None) -> Any:
    if checkpoint is not None:
        if not isinstance(model, nn.Module):
            raise ModelError(f"A checkpoint needs a torch.nn.Module to load into, not a {type(model).__name__}.")
        checkpoint.load_into(model, checkpoint.read())
    return model


def _fitted(
    build: Callable[..., object], name: str, settings: dict[str, object], usual_classes: int, checkpoint: Checkpoint
) -> Any:
    """Build for as many classes as the checkpoint has, unless the config says how many."""
    weights, model = checkpoint.read(), _call(build, name, settings)
    if "num_classes" not in settings and (count := class_count(model, usual_classes, weights)) != usual_classes:
        model = build(**settings, num_classes=count)
    checkpoint.load_into(model, weights)
    return model


def _warn_of_random_weights(name: str) -> None:
    warnings.warn(f"{name} has random weights, because no checkpoint was given.", GpuevalWarning, stacklevel=4)


def _ssd(name: str, checkpoint: Checkpoint | None, settings: dict[str, object]) -> Any:
    if checkpoint is not None:
        return _fitted(_SSDS[name], name, settings, 21, checkpoint)
    _warn_of_random_weights(name)
    return _call(_SSDS[name], name, settings)


def _siamrpn(checkpoint: Checkpoint | None, config: Config | None) -> Any:
    if config is None:
        if checkpoint is None or not checkpoint.path.with_name("config.yaml").is_file():
            raise OptionError("siamrpn is built from pysot's config.yaml. Pass that file as config (--config).")
        config = checkpoint.path.with_name("config.yaml")
    model = SiamRPN(read_config(config))
    if checkpoint is None:
        _warn_of_random_weights("siamrpn")
    return _with_weights(model, checkpoint)


def _ultralytics(name: str, checkpoint: Checkpoint | None, settings: dict[str, object]) -> Any:
    try:
        from ultralytics import YOLO
    except ImportError as error:
        raise ModelError("This model needs Ultralytics, which is under the AGPL: pip install ultralytics") from error
    try:
        model = _call(YOLO, "YOLO", {"model": str(Path(name).expanduser())} | settings)
    except OptionError:
        raise
    except Exception as error:  # its loader unpickles, and may download
        raise ModelError(f"Ultralytics cannot load {name!r}: {error}") from error
    if checkpoint is None and name.endswith((".yaml", ".yml")):
        _warn_of_random_weights(name)
    _with_weights(model.model, checkpoint)
    return model


def _torchvision(name: str, checkpoint: Checkpoint | None, settings: dict[str, object]) -> Any:
    from torchvision import models

    require_choice("torchvision detector", name, models.list_models(models.detection))
    build, published = models.get_model_builder(name), models.get_model_weights(name)
    coco_names = published["DEFAULT"].meta["categories"]
    if checkpoint is not None:
        bare = {"weights": None, "weights_backbone": None} | settings
        model = _fitted(build, name, bare, len(coco_names), checkpoint)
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
        import transformers
    except ImportError as error:
        raise ModelError("Hugging Face models need the hf extra: pip install transformers timm") from error
    source = {key: settings[key] for key in _SOURCE if key in settings}
    try:
        kind = type(config := transformers.AutoConfig.from_pretrained(name, **source))
        loader = transformers.AutoModelForObjectDetection
        if config.model_type == "vitpose":
            loader = transformers.VitPoseForPoseEstimation
        elif reads_text(config):
            loader = transformers.AutoModelForZeroShotObjectDetection
        elif kind not in loader._model_mapping and kind in transformers.MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING:
            loader = transformers.AutoModelForUniversalSegmentation
        model = loader.from_pretrained(name, **settings)
    except (OSError, ValueError, ImportError) as error:
        raise ModelError(f"Cannot load {name!r} as a Hugging Face detector or pose model: {error}") from error
    with contextlib.suppress(ModelError):  # `evaluate` may be given one
        setattr(model, PROCESSOR, load_processor(name, reads_text(config), **source))
    return model


def _with_renamed_weights(model: Any, checkpoint: Checkpoint | None) -> Any:
    """transformers 5 saves weights under the names that version 4 gave them, and renames them as it loads."""
    try:
        return _with_weights(model, checkpoint)
    except ModelError:
        assert checkpoint is not None
        weights, settings = checkpoint.read(), {"output_loading_info": True, "ignore_mismatched_sizes": True}
        inner = {key.partition(".")[2]: value for key, value in weights.items()}  # of a Lightning module
        for own in (weights, inner):
            renamed, faults = type(model).from_pretrained(None, config=model.config, state_dict=own, **settings)
            if all(str(key).endswith("num_batches_tracked") for keys in faults.values() for key in keys):
                model.load_state_dict(renamed.state_dict())
                return model
        raise


def reads_text(config: object) -> bool:
    """Whether a Hugging Face model is an open-vocabulary detector."""
    from transformers import MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING

    return type(config) in MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING


def load_processor(name: PathLike, with_text: bool = False, **settings: object) -> Any:
    from transformers import AutoImageProcessor, AutoProcessor

    name = os.path.expanduser(name)  # noqa: PTH111  (a name on the hub is no path)
    try:
        return (AutoProcessor if with_text else AutoImageProcessor).from_pretrained(name, **settings)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Cannot load the image processor of {name!r}: {error} Check processor= (--processor)."
        ) from error
