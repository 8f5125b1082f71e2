"""The splits of the benchmarks after OTB, and the results of those that make one pass: `<sequence>.txt`."""

import zipfile
import zlib
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import torch

from gpueval.datasets.options import NfsFormat, VideoFormat
from gpueval.datasets.tracking import layouts, otb_results
from gpueval.datasets.tracking.lookalikes import spare_images
from gpueval.datasets.tracking.official import Listed, Names, judge_list, official_list
from gpueval.datasets.tracking.rows import BOXES, Rows, parse_rows
from gpueval.datasets.tracking.split import STAGES_FILE, VideoSplit, runs_in_memory
from gpueval.datasets.tracking.videos import Readers, Video, entries, split_tracks
from gpueval.errors import DataError, OptionError, listing, require_choice
from gpueval.files import PathLike, naming_failures
from gpueval.limits import FILE_BYTES
from gpueval.options import Settings
from gpueval.structures.scores import Noted
from gpueval.structures.tracks import Tracks

Lister = Callable[[PathLike | None, str], Readers]

LISTERS: dict[str, Lister] = {
    "lasot": layouts.lasot,
    "lasot-ext": layouts.lasot,
    "tnl2k": layouts.tnl2k,
    "uav123": layouts.uav123,
}
_PYTRACKING_PREFIXES = {"uav123": "uav_", "nfs": "nfs_"}
_KIT_FRAMES = {"paddle-1": 2500}  # of LaSOT-ext, whose download has 2,703


class ListedSplit(VideoSplit):
    """A split whose `title` names its layout for a `Lister`, and its official list."""

    splits: tuple[str, ...] = ("test",)  # the default first
    exact_names = False

    def choose_split(self, settings: Settings) -> str:
        given = settings.split or self.splits[0]
        self.name = next((own for own in self.splits if own.lower() == str(given).lower()), given)
        require_choice("split", self.name, self.splits)
        return self.name

    def choose(self, lister: Lister, title: str, options: VideoFormat, settings: Settings) -> list[Video]:
        self.choose_split(settings)
        self.title, readers = title, lister(settings.root, title)
        if not readers:
            raise DataError(f"{settings.root or 'The data set'} lists no sequences of {title}. Copy it again.")
        self.edition, self.listed = options.edition, official_list(title.removesuffix("30").lower())
        self.names = Names([*readers, *self.listed], _PYTRACKING_PREFIXES.get(options.edition, ""), self.exact_names)
        if unknown := [name for name in options.sequences or () if self.names.find(name) not in readers]:
            raise OptionError(f"Unknown sequences: {listing(unknown)}. Choose from: {listing(readers, 100)}.")
        picks_test_set = title == "lasot" and not options.sequences  # its download holds the training sequences too
        chosen = layouts.lasot_test_set(readers) if picks_test_set else Noted(list(options.sequences or readers))
        wanted, self.warnings = set(map(self.names.find, chosen.value)), chosen.warnings
        return [readers[name]() for name in [name for name in readers if name in wanted][: settings.limit]]

    def hold(self, videos: list[Video]) -> None:
        super().hold(videos)
        self.truth.facts.update(layout=self.title, benchmark=self.edition)
        if any(video.absent is not None for video in videos):
            flags = [np.zeros(len(video), bool) if video.absent is None else video.absent for video in videos]
            self.truth.columns["absent"] = torch.from_numpy(np.concatenate(flags))

    def judge(self) -> list[str]:
        return judge_list(self.videos, {name: own.frames for name, own in self.listed.items()}, self.title, "sequences")

    def check_images(self) -> list[str]:
        """Not where the labels are known to be whole, as for UAV123's ranges. LaSOT-ext's flags confirm its rows."""
        lengths = {name: own.frames for name, own in self.listed.items()}
        unsure = [video for video in self.videos if lengths.get(video.name) != len(video)]
        own = (video for video in unsure if self.title != "lasot-ext" or video.name not in lengths)
        return spare_images(own, "Check that the ground truth is whole, with a row for every frame.")

    def key(self, name: Hashable) -> Hashable:
        return self.names.find(str(name)) or name


class OnePassSplit(ListedSplit):
    def __init__(self, options: VideoFormat, settings: Settings, as_in_kit: bool = False) -> None:
        self.hold(self.choose(LISTERS[options.edition], options.edition, options, settings))
        self.warnings += self.judge() + self.check_images()
        if as_in_kit and options.edition == "lasot-ext":
            counted = [np.arange(len(video)) < _KIT_FRAMES.get(video.name, len(video)) for video in self.videos]
            self.truth.columns["counted"] = torch.from_numpy(np.concatenate(counted))

    def read_runs(self, given: Path | Sequence[object]) -> Noted[list[list[Rows]]]:
        return self.fit(self.find_runs(given))

    def find_runs(self, given: Path | Sequence[object]) -> list[tuple[str, list[Rows]]]:
        """Each video's runs, with where they came from."""
        if not isinstance(given, Path):
            return [("The prediction", runs_in_memory(*own, BOXES)) for own in zip(self.videos, given, strict=True)]
        if given.suffix.lower() == ".zip" and not given.is_dir():
            return _read_zip(given, self.ids, self.names)
        return otb_results.read_results(given, self.videos, "ope", self.names.find)

    def fit(self, found: list[tuple[str, list[Rows]]]) -> Noted[list[list[Rows]]]:
        runs, long = [], []
        for video, (source, own) in zip(self.videos, found, strict=True):
            if len(own) != 1:
                raise DataError(f"{source} holds {len(own)} runs of {video.name}, but {self.edition} makes one pass.")
            rows, least = own[0], _KIT_FRAMES.get(video.name, len(video)) if "counted" in self.truth.columns else None
            if len(rows) < min(least or len(video), len(video)) or len(video) == 1 < len(rows):
                raise DataError(
                    f"{source} has {len(rows)} rows, but {video.name} has {len(video)} frames. "
                    "Check that the run finished, and is of this data set."
                )
            long += [video.name] * (len(rows) > len(video))
            runs.append([rows if len(rows) == len(video) else rows[np.arange(len(video)).clip(max=len(rows) - 1)]])
        note = f"The results for {listing(long, 5)} have more rows than there are frames, and were cut."
        return Noted(runs, [note] * bool(long))

    def write(self, folder: Path, predictions: Tracks) -> list[str]:
        for video, [run] in zip(self.videos, split_tracks(self.videos, predictions), strict=True):
            otb_results.write_pass(folder, video.name, *run)
        self.write_stages(folder, predictions)
        return []

    def result_files(self, folder: Path) -> list[Path]:
        own = (folder / form.format(name) for name in self.ids for form in ("{}.txt", "times/{}_time.txt"))
        return [*own, folder / STAGES_FILE]

    def other_results(self, folder: Path) -> list[str]:
        others = self.names.names - set(self.ids)
        return [file.name for file in entries(folder) if file.suffix == ".txt" and file.stem in others]


class NfsSplit(OnePassSplit):
    """Which rows count depends on the number of frames. The images tell that, or the official list, or a result."""

    def __init__(self, options: NfsFormat, settings: Settings, as_in_kit: bool = False) -> None:
        self.fps, self.given = options.fps, self.choose(layouts.nfs, f"nfs{options.fps}", options, settings)
        if self.fps == 240:
            self.listed = {name: own._replace(frames=None) for name, own in official_list("nfs").items()}
        self.counts = [len(video.find_frames()) or self._listed_count(video) for video in self.given]
        self._fit_to(self.counts)
        for video, count in zip(self.videos, self.counts, strict=True):
            if count and abs(count - len(video)) > 1:
                raise DataError(
                    f"{video.name} has {count} images at {self.fps} frames a second, which do not fit its "
                    f"{len(video)} rows of ground truth. Copy it again, or leave it out with sequences=."
                )
        self.warnings = self.judge() if all(self.counts) else []

    def _listed_count(self, video: Video) -> int:
        """0 unless the ground truth fits it."""
        count = self.listed.get(video.name, Listed()).frames or 0
        return count if len(layouts.fit_nfs(video, count, self.fps)) == count else 0

    def _fit_to(self, counts: Sequence[int]) -> None:
        self.hold([layouts.fit_nfs(video, count, self.fps) for video, count in zip(self.given, counts, strict=True)])

    def read_runs(self, given: Path | Sequence[object]) -> Noted[list[list[Rows]]]:
        found = self.find_runs(given)
        rows = [len(runs[0]) if runs else 0 for _, runs in found]
        if not all(self.counts):
            self._fit_to([known or own for known, own in zip(self.counts, rows, strict=True)])
        for video, known, count, (source, _) in zip(self.videos, self.counts, rows, found, strict=True):
            if not len(video) <= count <= 2 * len(video):
                unit = "frames" if known else "rows of ground truth"
                raise DataError(
                    f"{source} has {count} rows, but at fps={self.fps} {video.name} has {len(video)} {unit}. "
                    "Check that the run finished, and that fps= (30 or 240) is the rate at which it ran."
                )
        return self.fit(found).adding(*[] if all(self.counts) else self.judge())


def _read_zip(path: Path, wanted: Sequence[str], names: Names) -> list[tuple[str, list[Rows]]]:
    """A submission, which holds `<sequence>.txt` at its top."""
    try:
        with naming_failures("read", path), zipfile.ZipFile(path) as archive:
            texts = [own for own in archive.infolist() if own.filename.endswith(".txt")]
            members = {names.find(own.filename.removesuffix(".txt")): own for own in texts}
            if missing := [name for name in wanted if name not in members]:
                inner = {PurePosixPath(own.filename).stem for own in texts} & set(missing)
                hint = "They lie in a folder: zip the files themselves." if inner else "Each needs a <sequence>.txt."
                raise DataError(f"{path} has no results for {listing(missing)} at its top. {hint}")
            if sum(members[name].file_size for name in wanted) > FILE_BYTES:
                raise DataError(f"{path} unpacks to over {FILE_BYTES >> 30} GiB. Check that it is the right file.")
            sources = {f"{path}/{members[name].filename}": members[name] for name in wanted}
            lines = {source: archive.read(own).decode("utf-8-sig").splitlines() for source, own in sources.items()}
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise DataError(f"{path} is not a readable zip file ({error}). Copy it again, or pass its folder.") from None
    return [(source, [parse_rows("\n".join(own), BOXES, source)]) for source, own in lines.items()]
