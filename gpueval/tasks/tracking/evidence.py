"""The evidence of long videos, in about 30 bytes a frame. OTB's and the earlier VOT's keeps whole tables instead.

It holds each row's overlap, so that no mask is needed to explain a result, and boxes only to float32's precision.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.groups import expand_ranges, group_offsets
from gpueval.structures.evidence import Columns, Evidence, only_frames, renumbering
from gpueval.structures.scores import Scores
from gpueval.structures.tracks import BOX, MASK, POLYGON, STAGES, Regions, Targets, TimedTracks, Tracks, VideoTruth


def with_short_evidence(
    scores: Scores,
    family: str,
    truth: VideoTruth,
    tracks: Tracks,
    overlap: Tensor,
    settings: Mapping[str, object],
    **tables: Columns,
) -> Scores:
    """`overlap` is NaN where there is none to judge. `tables` are what else the analysis needs of the predictions."""
    labels = {name: {name: column} for name, column in truth.columns.items()}
    labels["targets"] = _shapes(truth.rows) | {"lengths": group_offsets(truth.rows.sequence, len(truth.ids)).diff()}
    offsets = group_offsets(tracks.run, int(tracks.run[-1]) + 1)
    runs = {"first": tracks.frame[offsets[:-1]], "last": tracks.frame[offsets[1:] - 1]}
    found = {"tracks": _shapes(tracks) | {"overlap": overlap.float()}, "runs": runs, **tables}
    facts = {"sequences": truth.ids, "attributes": truth.attributes, **truth.facts}
    if isinstance(tracks, TimedTracks):
        found["stages"], facts = dict(zip(STAGES, tracks.stages.half().T, strict=True)), facts | tracks.facts
    evidence = Evidence.of(family, labels, found, settings, **facts)
    return replace(scores, details={**scores.details, "sequences": truth.ids}, evidence=evidence)


def _shapes(rows: Regions) -> Columns:
    """A mask stands as its box."""
    region = rows.region[:, : POLYGON if (rows.kind == POLYGON).any() else BOX].float()
    whole = region.short()
    return {
        "kind": rows.kind.masked_fill(rows.kind >= MASK, BOX),
        "region": whole if whole.eq(region).all() else region,
    }


def whole_tables(evidence: Evidence) -> tuple[Columns, Columns]:
    """The columns of `Targets` and of `Tracks`, from either form."""
    if "runs" not in evidence.predicted:
        return evidence.truth["targets"], evidence.predicted["tracks"]

    def regions(columns: Columns) -> Columns:
        region = columns["region"].double()
        return {"kind": columns["kind"], "region": pad(region, (0, POLYGON - region.shape[1]), value=torch.nan)}

    targets, tracks, runs = evidence.truth["targets"], evidence.predicted["tracks"], evidence.predicted["runs"]
    sequence, frame = expand_ranges(targets["lengths"].cumsum(0) - targets["lengths"], targets["lengths"])
    reach = runs["last"] - runs["first"]
    run, place = expand_ranges(torch.zeros_like(reach), reach.abs() + 1)
    rows = {"frame": runs["first"][run] + place * reach.sign()[run], "run": run, "seconds": place.double() * torch.nan}
    return regions(targets) | {"frame": frame, "sequence": sequence}, regions(tracks) | rows


def of_sequences(evidence: Evidence, chosen: Tensor) -> tuple[VideoTruth, Tracks, Tensor]:
    """What was scored of some rising sequences, and a mask of those tracks' rows."""
    (targets, tracks), facts = whole_tables(evidence), dict(evidence.facts)
    names, attributes = facts.pop("sequences"), facts.pop("attributes", {})
    numbers = renumbering(chosen, len(names))
    frames = (numbers[targets["sequence"]] >= 0).nonzero().squeeze(1)
    places, renumbered = renumbering(frames, len(targets["frame"])), numbers.tolist()
    rows = places[tracks["frame"]] >= 0
    targets, tracks = (
        only_frames(targets | {"sequence": numbers[targets["sequence"]]}, places),
        only_frames(tracks, places),
    )
    tracks["run"] = tracks["run"].unique_consecutive(return_inverse=True)[1]

    columns = {
        name: own[name][chosen] if name == "sizes" else own[name][..., frames]
        for name, own in evidence.truth.items()
        if name != "targets"
    }
    members = {name: [renumbered[n] for n in own if renumbered[n] >= 0] for name, own in attributes.items()}
    ids, present = [names[n] for n in chosen.tolist()], {name: own for name, own in members.items() if own}
    truth = VideoTruth(Targets(**targets), ids, facts=facts, attributes=present, columns=columns)
    if not (stages := evidence.predicted.get("stages")):
        return truth, Tracks(**tracks), rows
    return truth, TimedTracks(**tracks, stages=torch.stack(list(stages.values()), 1)[rows].float(), facts={}), rows
