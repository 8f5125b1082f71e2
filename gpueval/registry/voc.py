from gpueval.registry.entries import CONVENTION, DETECTOR, Benchmark, Option, names

_OPTIONS = (
    CONVENTION,
    Option("iou_threshold", "the overlap that a match needs", float),
    Option("categories", "the classes to score, separated by commas", names),
    Option("download", "fetch the data set if it is missing", bool),
)

ENTRIES = (
    Benchmark("voc07", "Pascal VOC 2007 detection, 11-point mAP", "voc.VocSuite", _OPTIONS, DETECTOR),
    Benchmark("voc12", "Pascal VOC 2010-2012 detection, area mAP", "voc.VocSuite", _OPTIONS, DETECTOR),
)
