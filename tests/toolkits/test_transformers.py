"""Hugging Face's models give the detections of their own processors. All but DETR have seeded weights."""

import string

import pytest
import torch

import gpueval
from tests.photographs import NAMES, as_records, assert_same

pytestmark = pytest.mark.toolkit
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SWIN = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 4}


@pytest.fixture(scope="module")
def transformers(package):
    return package("transformers")


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def published(model, processor, folder):
    for part in (model.eval(), processor):
        part.save_pretrained(folder)
    return f"hf:{folder}"


def shaken(model, scale):
    """Fresh heads give every query the same box."""
    for parameter in model.parameters():
        parameter += scale * torch.randn_like(parameter)
    return model.eval()


def test_detr(transformers, photographs):
    name = "facebook/detr-resnet-50"
    model = transformers.DetrForObjectDetection.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, size={"max_height": 256, "max_width": 256})
    theirs = []
    for own in photographs.pictures():
        output = model(**processor(own, return_tensors="pt"))
        found = processor.post_process_object_detection(output, 0, [own.shape[:2]])[0]
        labels = torch.tensor([{1: 0, 18: 1, 10: 2}.get(label, -1) for label in found["labels"].tolist()])
        theirs.append({key: column[labels >= 0] for key, column in (found | {"labels": labels}).items()})
    for batch_size in (1, 4):
        assert_same(photographs.detections(model, processor=processor, batch_size=batch_size), as_records(theirs))


@pytest.mark.parametrize("family", ["Mask2Former", "MaskFormer"])
def test_instance_segmentation(transformers, photographs, tmp_path, family):
    backbone = transformers.SwinConfig(out_features=[f"stage{n}" for n in range(1, 5)], **SWIN)
    shared = {"backbone_config": backbone, "id2label": dict(enumerate(NAMES)), "mask_feature_size": 32}
    if family == "Mask2Former":
        sizes = {"feature_size": 32, "hidden_dim": 32, "encoder_feedforward_dim": 16, "dim_feedforward": 16}
        config = transformers.Mask2FormerConfig(encoder_layers=1, decoder_layers=2, num_queries=16, **sizes, **shared)
        model = shaken(transformers.Mask2FormerForUniversalSegmentation(config), 0.1)
    else:
        decoder = transformers.DetrConfig(d_model=32, decoder_layers=1, decoder_ffn_dim=16, num_queries=16)
        config = transformers.MaskFormerConfig(decoder_config=decoder, fpn_feature_size=32, **shared)
        model = shaken(transformers.MaskFormerForInstanceSegmentation(config), 0.1)
    processor = getattr(transformers, f"{family}ImageProcessor")(size={"shortest_edge": 128, "longest_edge": 192})
    theirs = []
    for own in photographs.pictures():
        output, settings = model(**processor(own, return_tensors="pt")), {"return_binary_maps": True}
        found = processor.post_process_instance_segmentation(output, 0, target_sizes=[own.shape[:2]], **settings)[0]
        scores, labels = ([one[key] for one in found["segments_info"]] for key in ("score", "label_id"))
        theirs.append({"scores": scores, "labels": labels, "masks": found["segmentation"]})
    name, theirs = published(model, processor, tmp_path), as_records(theirs)
    for batch_size in (1, 4):
        assert_same(photographs.detections(name, "coco-segm", batch_size=batch_size), theirs, "segmentation")
    from pycocotools.mask import toBbox

    boxes = [own | {"bbox": toBbox(own["segmentation"]).tolist()} for own in theirs]
    assert_same(photographs.detections(name), boxes)


@pytest.mark.parametrize("family", ["Owlv2", "OwlViT"])
def test_owl(transformers, photographs, tmp_path, family):
    tokens = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {token: number for number, token in enumerate(["!", *tokens, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], pad_token="!", model_max_length=16)
    images = getattr(transformers, f"{family}ImageProcessor")(size={"height": 96, "width": 96})
    processor = getattr(transformers, f"{family}Processor")(images, tokenizer)
    parts = {"text_config": TINY | {"vocab_size": 60}, "vision_config": TINY | {"image_size": 96, "patch_size": 16}}
    config = getattr(transformers, f"{family}Config")(projection_dim=16, **parts)
    model = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    for name, parameter in model.named_parameters():
        if "head" in name:
            parameter.normal_(0, 0.2)
    theirs = []
    for own in photographs.pictures():
        output = model(**processor(images=own, text=[NAMES], return_tensors="pt"))
        theirs += processor.post_process_grounded_object_detection(output, 0, [own.shape[:2]])
    name, theirs = published(model, processor, tmp_path), as_records(theirs)
    assert len({own["category_id"] for own in theirs}) > 1
    for batch_size in (1, 4):
        assert_same(photographs.detections(name, batch_size=batch_size), theirs)
    assert len(photographs.detections(name, max_per_image=5)) == 5 * len(photographs.paths)


@pytest.mark.parametrize("captions", [[NAMES], [NAMES[:2], NAMES[2:]]], ids=["one caption", "two"])
def test_grounding_dino(transformers, photographs, tmp_path, captions):
    """Boxes are the processor's. A class's score is the mean over its words, as in the paper's evaluation."""
    words = {100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 0: "[PAD]", 1012: "."}
    words |= dict(enumerate(" ".join(NAMES).split(), 200))
    tokenizer = transformers.BertTokenizer({words.get(number, f"[unused{number}]"): number for number in range(1030)})
    images = transformers.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 192})
    processor = transformers.GroundingDinoProcessor(images, tokenizer)
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(out_indices=[2, 3, 4], **SWIN),
        text_config=transformers.BertConfig(vocab_size=1030, **TINY),
        max_text_len=16 if len(captions) == 1 else 7,
        **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 12},
        **{"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2},
    )
    model = shaken(transformers.GroundingDinoForObjectDetection(config), 0.05)
    model.model.decoder.layer_norm.weight.mul_(0.2)  # or most scores are 0 or 1
    theirs = []
    for own in photographs.pictures():
        parts = []
        for names in captions:
            inputs = processor(images=own, text=[names], return_tensors="pt")
            output, spelled = model(**inputs), tokenizer.convert_ids_to_tokens(inputs["input_ids"][0])
            found = processor.post_process_grounded_object_detection(output, threshold=-1, target_sizes=[own.shape[:2]])
            for name in names:
                scores = output.logits[0, :, [spelled.index(word) for word in name.split()]].sigmoid().mean(1)
                parts.append((found[0]["boxes"], scores, torch.full((12,), NAMES.index(name))))
        theirs.append(dict(zip(("boxes", "scores", "labels"), map(torch.cat, zip(*parts, strict=True)), strict=True)))
    name = published(model, processor, tmp_path)
    for batch_size in (1, 4):
        assert_same(photographs.detections(name, batch_size=batch_size), as_records(theirs))


@pytest.fixture
def detr(transformers):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = transformers.DetrConfig(
        backbone_config=backbone, id2label=dict(enumerate(NAMES)), init_std=0.3, num_queries=12, **sizes
    )
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 96})
    return transformers.DetrForObjectDetection(config).eval(), processor


def test_a_wrapper_that_needs_the_mask_gets_it(detr, photographs):
    model, processor = detr

    def wrapper(pixel_values, pixel_mask):
        return model(pixel_values=pixel_values, pixel_mask=pixel_mask)

    options = {"processor": processor, "classes": NAMES}
    assert_same(photographs.detections(wrapper, **options), photographs.detections(model, **options))


def test_a_processor_may_lie_apart_and_a_guessed_one_is_named(detr, photographs, tmp_path):
    model, processor = detr
    assert "default DetrImageProcessor" in " ".join(photographs.evaluate(model, limit=1).warnings)
    assert "default" not in " ".join(photographs.evaluate(model, limit=1, processor=processor).warnings)
    model.save_pretrained(tmp_path / "model"), processor.save_pretrained(tmp_path / "processor")
    ours = photographs.detections(f"hf:{tmp_path / 'model'}", processor=str(tmp_path / "processor"))
    assert_same(ours, photographs.detections(model, processor=processor))
    with pytest.raises(gpueval.GpuevalError, match="processor="):
        photographs.evaluate(f"hf:{tmp_path / 'model'}")


@pytest.mark.parametrize("prefix", ["", "model."])
def test_weights_under_the_names_that_are_saved(detr, tmp_path, prefix):
    from safetensors.torch import load_file

    model, processor = detr
    name = published(model, processor, tmp_path / "before")
    shaken(model, 0.1).save_pretrained(tmp_path / "after")
    saved = load_file(tmp_path / "after/model.safetensors")
    assert saved.keys() != model.state_dict().keys()
    torch.save({"state_dict": {prefix + key: value for key, value in saved.items()}}, path := tmp_path / "last.ckpt")
    torch.testing.assert_close(gpueval.load_model(name, path).state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.save(dict(list(saved.items())[1:]), path)
    with pytest.raises(gpueval.GpuevalError, match="does not fit"):
        gpueval.load_model(name, path)


def test_a_detector_has_no_masks(transformers, photographs):
    config = transformers.YolosConfig(image_size=[64, 64], id2label=dict(enumerate(NAMES)), **TINY)
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 96})
    with pytest.raises(gpueval.GpuevalError, match="gets no masks"):
        photographs.evaluate(transformers.YolosForObjectDetection(config), "coco-segm", processor=processor)


def test_vitpose_is_built_by_name(transformers, tmp_path):
    config = transformers.VitPoseConfig(backbone_config=transformers.VitPoseBackboneConfig(out_indices=[1], **TINY))
    name = published(transformers.VitPoseForPoseEstimation(config), transformers.VitPoseImageProcessor(), tmp_path)
    assert isinstance(gpueval.load_model(name), transformers.VitPoseForPoseEstimation)
