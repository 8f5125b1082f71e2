from gpueval.registry.entries import DETECTOR, Benchmark, Option, names


def numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


_OPTIONS = (
    Option("iou_thresholds", "the overlaps to average over, separated by commas", numbers),
    Option("max_detections", "the most detections that count for each image and category", numbers),
    Option("categories", "the classes to score, separated by commas", names),
)
_SIGMAS = Option("sigmas", "each keypoint's spread in OKS, separated by commas", numbers)
_MODEL = (*DETECTOR, Option("images", "the folder of the images, if it is not beside the annotations"))

ENTRIES = (
    Benchmark("coco", "COCO detection, box AP", "coco.CocoSuite", _OPTIONS, _MODEL),
    Benchmark("coco-keypoints", "COCO keypoints, OKS AP", "coco.CocoSuite", (*_OPTIONS, _SIGMAS), _MODEL),
    Benchmark("coco-segm", "COCO instance segmentation, mask AP", "coco.CocoSuite", _OPTIONS, _MODEL),
)
