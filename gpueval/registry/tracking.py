from gpueval.registry.entries import CONVENTION, Benchmark, Option, names


def lengths(text: str) -> list[int]:
    return [int(part) for part in text.replace("-", ",").split(",")]


_SEQUENCES = Option("sequences", "the sequences to score, separated by commas", names)
_TRACKER = (
    Option("seed", "seeds each run of a tracker (default 0)", int),
    Option("image_type", "what a tracker is given in place of its toolkit's usual: bgr, rgb or pil"),
    Option("tracker_config", "pysot's YAML file for a SiamRPN network"),
    Option("crops", "where SiamRPN's crops are made: device (default) or opencv"),
)
_OTB = (
    CONVENTION,
    _SEQUENCES,
    Option("protocol", "ope (default), tre or sre"),
    Option("round_boxes", "round a tracker's boxes before scoring them", bool),
)
_OTB_RUN = (*_TRACKER, Option("shift_start", "move the start box by half a pixel, as pysot's test.py does", bool))
_VOT = (_SEQUENCES, Option("eao_interval", "the run lengths that EAO averages, as LOW,HIGH", lengths))
_VOT_RUN = (*_TRACKER, Option("repetitions", "runs of each sequence (default 1)", int))

ENTRIES = (
    *(
        Benchmark(name, f"{title} single-object tracking, success and precision", "otb.OtbSuite", _OTB, _OTB_RUN)
        for name, title in {"otb100": "OTB-100", "otb50": "OTB-50 (TB-50)", "otb2013": "OTB-2013"}.items()
    ),
    *(
        Benchmark(f"vot{year}", f"VOT{year} tracking with restarts, EAO", "vot.VotSuite", _VOT, _VOT_RUN)
        for year in range(2016, 2020)
    ),
)
