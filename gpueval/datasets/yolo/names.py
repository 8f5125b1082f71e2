"""The names by which results refer to images."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

from gpueval.datasets.split import file_stem, id_advice, spelled_id
from gpueval.errors import DataError, listing

Places = dict[str, list[int]]


class ImageNames:
    """An image's id is the name of its result file: its path below all images' folder, with _ for / and no suffix."""

    def __init__(self, paths: Sequence[str], kept: int) -> None:
        """The first so many `paths` are those that are not left out."""
        self.folder, self.files = _below_common_folder(paths)
        flat = list(map(_flattened, self.files))
        self._flat = _places(flat)
        # Where two would share an id, each keeps all of its path.
        pairs = zip(flat, self.files, strict=True)
        self.ids = [name if len(self._flat[name]) == 1 else file.replace(os.sep, "%2F") for name, file in pairs]
        self._flat |= _places(self.ids)
        self._flat_of_kept = _places(map(_flattened, _below_common_folder(paths[:kept])[1]))
        stems = [file.rpartition(os.sep)[2].rpartition(".")[0] for file in self.files]
        self._stems, self._loose = _places(stems), _places(map(spelled_id, stems))

    def of_text_files(self, stems: Sequence[str], source: object) -> list[int]:
        """Newer releases count from the folder of the images that they kept, and older ones write the bare stem."""
        namings = [self._flat, self._flat_of_kept, self._stems]
        namings.sort(key=lambda places: not all(stem in places for stem in stems))
        found = self._one_each(stems, [_first(stem, namings) for stem in stems], source)
        for place, files in _places(map(str, found)).items():
            if len(files) > 1:
                names = listing(f"{stems[file]}.txt" for file in files)
                raise DataError(f"{source}: {names} are all results for {self.files[int(place)]}. Keep one.")
        return found

    def of_records(self, names: Sequence[tuple[object, object]], source: object) -> list[int]:
        """From each image_id and file_name, of which the second only decides between images of one id."""
        found = []
        for image_id, file_name in names:
            places = self._candidates(image_id)
            found.append([own for own in places if self.files[own].rpartition(os.sep)[2] == file_name] or places)
        return self._one_each([image_id for image_id, _ in names], found, source)

    def id_of(self, name: object) -> object:
        """Of any name that means one image. Others stay as they are."""
        places = (isinstance(name, str) and self._flat.get(name)) or self._candidates(name)
        return self.ids[places[0]] if len(places) == 1 else name

    def _candidates(self, name: object) -> list[int]:
        """A number has lost its leading zeros, so only text can match exactly."""
        exact = _first(name, [self._stems, self._flat]) if isinstance(name, str) else []
        return exact or self._loose.get(file_stem(spelled_id(name)), [])

    def _one_each(self, names: Sequence[object], found: Sequence[list[int]], source: object) -> list[int]:
        if unknown := [name for name, places in zip(names, found, strict=True) if not places]:
            raise DataError(
                f"{source}: results for unknown images, such as {listing(map(repr, unknown[:5]))}. The split has "
                f"images such as {listing(map(repr, self.ids[:3]))}. {id_advice(unknown, self.ids)}"
            )
        for name, places in zip(names, found, strict=True):
            if len(places) > 1:
                files, ids = (listing((column[own] for own in places), 5) for column in (self.files, self.ids))
                raise DataError(
                    f"{source}: {name!r} is ambiguous, since it fits more than one image: {files}. "
                    f"Give the images distinct names, or pass text files with the stems {ids}."
                )
        return [places[0] for places in found]


def _below_common_folder(paths: Sequence[str]) -> tuple[str, list[str]]:
    folder = os.path.commonpath(list({path.rpartition(os.sep)[0] or os.sep for path in paths}))
    start = len(folder.rstrip(os.sep)) + 1
    return folder, [path[start:] for path in paths]


def _flattened(file: str) -> str:
    return file.rpartition(".")[0].replace(os.sep, "_")


def _places(names: Iterable[str]) -> Places:
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[name].append(place)
    return dict(places)


def _first(name: str, namings: Sequence[Places]) -> list[int]:
    return next((places[name] for places in namings if name in places), [])
