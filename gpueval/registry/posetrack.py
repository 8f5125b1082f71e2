from gpueval.registry.entries import CONVENTION, DETECTOR, Benchmark, Option, names


def size(text: str) -> tuple[int, int]:
    width, height = text.lower().replace(",", "x").split("x")
    return int(width), int(height)


_OPTIONS = (
    CONVENTION,
    Option("sequences", "the sequences to score, separated by commas", names),
    Option("joints", "the order of the predicted joints: coco, posetrack17, posetrack18, or their names", names),
    Option("joint_threshold", "tracking leaves out the joints that score less", float),
)
_MODEL_OPTIONS = (
    *(option for option in DETECTOR if option.name != "processor"),
    Option("detector", "the person detector for a heatmap network, named as for --model"),
    Option("person_boxes", "for a heatmap network: a COCO detection result file, or ground-truth"),
    Option("box_threshold", "leave out the people who score less", float),
    Option("crop_size", "a heatmap network's input, as WIDTHxHEIGHT", size),
    Option("flip_test", "average the heatmaps with those of the mirrored crop", bool),
    Option("heatmap_decoding", "quarter, dark, udp or argmax"),
    Option("oks_threshold", "drop a pose whose OKS with a better one is above this", float),
    Option("soft_nms", "lower the rank of similar poses instead, and keep 20 in a frame", bool),
    Option("link_similarity", "how poses are compared from frame to frame: iou or oks"),
    Option("link_matching", "hungarian or greedy"),
    Option("link_threshold", "a pose inherits an id only above this similarity", float),
)

ENTRIES = tuple(
    Benchmark(f"posetrack{year}", summary, "posetrack.PoseTrackSuite", _OPTIONS, _MODEL_OPTIONS)
    for year, summary in (
        ("17", "PoseTrack 2017 multi-person pose, per-joint AP and MOTA"),
        ("18", "PoseTrack 2018 multi-person pose, per-joint AP and MOTA"),
        ("21", "PoseTrack21 multi-person pose, per-joint AP, MOTA and HOTA"),
    )
)
