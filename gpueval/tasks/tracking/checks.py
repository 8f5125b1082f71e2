"""What makes a tracker's score suspect."""

from gpueval.structures.tracks import BOX, Tracks


def blank_boxes(tracks: Tracks) -> list[str]:
    count = int(((tracks.kind >= BOX) & ~tracks.region[:, :BOX].isfinite().all(1)).sum())
    return [f"{count:,} of the tracker's {len(tracks):,} boxes are NaN or infinite."] * bool(count)
