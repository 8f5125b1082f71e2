"""The layouts of the benchmarks after OTB, by the title that a result records."""

from collections.abc import Sequence

from gpueval.datasets.tracking import layouts, servers
from gpueval.datasets.tracking.later_vot import later_vot
from gpueval.datasets.tracking.one_pass import LISTERS
from gpueval.datasets.tracking.videos import Video

_BY_START = LISTERS | {
    "nfs": layouts.nfs,
    "got10k": servers.got10k,
    "trackingnet": servers.trackingnet,
    "vot": later_vot,
}


def read_listed(root: str, title: str, names: Sequence[str]) -> list[Video]:
    """Those of the videos that are still there."""
    readers = next(lister for start, lister in _BY_START.items() if title.startswith(start))(root, title)
    videos = [readers[name]() for name in names if name in readers]
    if title.startswith("nfs"):
        return [layouts.fit_nfs(video, len(video.find_frames()), int(title[3:])) for video in videos]
    return videos
