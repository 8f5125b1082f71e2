"""The rules of OTB and VOT in plain loops, with painted masks and padded fragments."""

import math

import numpy as np

NAN = math.nan


def corners(region):
    if len(region) == 8:
        return list(region)
    x, y, w, h = region
    return [x, y, x + w, y, x + w, y + h, x, y + h]


def painted(vertices, width, height):
    mask = np.zeros((height, width), bool)
    for y in range(height):
        crossings = []
        for i, (xi, yi) in enumerate(vertices):
            xj, yj = vertices[i - 1]
            if yi != yj and min(yi, yj) <= y <= max(yi, yj):
                crossings.append(int(xi + (y - yi) / (yj - yi) * (xj - xi)))
        crossings.sort()
        while len(crossings) > 1:
            if crossings[0] != crossings[1]:
                start = crossings.pop(0)
                mask[y, max(start, 0) : max(crossings[0] + 1, 0)] = True
            crossings.pop(0)
    return mask


def vot_overlap(a, b, bound):
    if len(a) == 1:
        return NAN
    if np.isnan(a).all():
        return 0.0
    shapes = [np.float32(corners(region)).reshape(4, 2) for region in (a, b)]
    lows = np.array([np.maximum(np.floor(shape.min(0)), 0) for shape in shapes], float)
    highs = np.array([np.minimum(np.ceil(shape.max(0)), bound) for shape in shapes], float)
    area_a, area_b = np.prod(highs - lows, 1)
    shared, origin = np.prod(highs.min(0) - lows.max(0)), lows.min(0)
    width, height = (highs.max(0) - origin + 1).astype(int)
    with np.errstate(all="ignore"):
        if area_a / area_b < 1e-10 or area_b / area_a < 1e-10 or min(width, height) < 1:
            return 0.0
        if shared / (area_a + area_b - shared) <= 0:
            return 0.0
        moved = [(shape - np.float32(origin)).astype(float) for shape in shapes]
        one, other = (painted((np.sign(v) * np.floor(abs(v) + 0.5)).tolist(), width, height) for v in moved)
        return float(np.float32((one & other).sum()) / np.float32((one | other).sum()))


def vot_scores(videos, runs, interval):
    """`videos[name]` has gt_rect, width, height and perhaps occlusion; `runs[name]` is a list of runs."""
    longest = max(len(video["gt_rect"]) for video in videos.values())
    frame_means, failures, fragments = [], 0, []
    for name, video in videos.items():
        truth, size = video["gt_rect"], np.array([video["width"], video["height"]])
        length, values = len(truth), [[] for _ in truth]
        tags = {"eao": [1] * length, "eao/occlusion": video.get("occlusion", [])}
        for run in runs[name]:
            for frame in range(length):
                overlap = vot_overlap(run[frame], truth[frame], size)
                if [1] not in run[max(frame - 9, 0) : frame + 1] and not math.isnan(overlap):
                    values[frame].append(overlap)
            failed = [frame for frame in range(length) if run[frame] == [2]]
            failures += len(failed) / len(runs[name])
            overlaps = [vot_overlap(row, target, size - 1) for row, target in zip(run, truth, strict=True)]
            overlaps = np.nan_to_num(overlaps).tolist() if failed else overlaps
            cuts = [0] + [frame + 5 for frame in failed if frame + 5 <= length]
            for p, q in zip(cuts, [*cuts[1:], None], strict=True):
                end, span = (length, length - p) if q is None else (q + 1, q - p + 1)
                row = overlaps[p:end] + [NAN if q is None else 0] * longest
                weights = {key: sum(tag[p:end]) / max(span, 1) / len(runs[name]) for key, tag in tags.items()}
                fragments.append((row, weights))
        frame_means += [np.mean(own) for own in values if own]
    frames = sum(len(video["gt_rect"]) for video in videos.values())
    scores = {"accuracy": np.mean(frame_means), "failures": failures, "robustness": 100 * failures / frames}
    for key in tags:
        curve = []
        for n in range(interval[0], min(interval[1], longest) + 1):
            alive = [(np.mean(row[1:n]), weights[key]) for row, weights in fragments if not math.isnan(row[n - 1])]
            total = sum(weight for _, weight in alive)
            curve.append(0 if not alive else sum(mean * weight for mean, weight in alive) / total if total else NAN)
        defined = [value for value in curve if not math.isnan(value)]
        scores[key] = np.mean(defined) if defined else NAN
    return scores


def restarted_run(tracker, frames, truth):
    """One run of a tracker with pysot's interface, a frame at a time."""
    rows, start = [], 0
    for number, (frame, region) in enumerate(zip(frames, truth, strict=True)):
        if len(region) == 4:
            region = corners([*region[:2], region[2] - 1, region[3] - 1])
        if number == start:
            xs, ys = region[0::2], region[1::2]
            width, height = max(xs) - min(xs), max(ys) - min(ys)
            scale = math.sqrt(math.dist(region[:2], region[2:4]) * math.dist(region[2:4], region[4:6]) / width / height)
            w, h = scale * width + 1, scale * height + 1
            tracker.init(frame, [sum(xs) / 4 - (w - 1) / 2, sum(ys) / 4 - (h - 1) / 2, w, h])
            rows.append([1])
        elif number < start:
            rows.append([0])
        elif vot_overlap(box := tracker.track(frame)["bbox"], region, frame.shape[1::-1]) > 0:
            rows.append(list(box))
        else:
            rows.append([2])
            start = number + 5
    return rows


def otb_curves(truth, runs, matlab):
    overlaps, distances = [], []
    for run in runs:
        run, own = list(run), truth[-len(run) :]
        if matlab:
            for row in range(1, len(run)):
                if (np.isnan(run[row]).all() or run[row][2] <= 0 or run[row][3] <= 0) and not np.isnan(own[row]).any():
                    run[row] = run[row - 1]
            run[0] = own[0]
        for (x, y, w, h), (tx, ty, tw, th) in zip(run, own, strict=True):
            shared = max(min(x + w, tx + tw) - max(x, tx), 0) * max(min(y + h, ty + th) - max(y, ty), 0)
            valid = tx > 0 and ty > 0 and tw > 0 and th > 0
            counts = (valid if matlab else tw > 0 and th > 0) and not math.isnan(x)
            overlaps.append(shared / (w * h + tw * th - shared) if counts and shared else 0)
            centre = tx + (tw - 1) / 2, ty + (th - 1) / 2
            placed = valid if matlab else centre[0] > 0 and centre[1] > 0
            distances.append(math.dist((x + (w - 1) / 2, y + (h - 1) / 2), centre) if placed else 0)
    success = [np.mean([overlap > i * 0.05 for overlap in overlaps]) for i in range(21)]
    return success, [np.mean([distance <= d for distance in distances]) for d in range(51)]


def otb_means(truths, runs, matlab):
    kinds = zip(*(otb_curves(truths[name], runs[name], matlab) for name in truths), strict=True)
    return [np.mean([curve for curve in curves if any(curve) or not matlab], 0) for curves in kinds]
