"""LVIS. Its tables hold only the detections that its rules score, so COCO's analysis applies to them."""

import math
from collections import Counter
from dataclasses import replace

from gpueval.report.content import Section, Sheet
from gpueval.structures.lvis import FREQUENCIES
from gpueval.structures.scores import Scores
from gpueval.tasks.detection.diagnosis.coco import CocoAnalysis
from gpueval.tasks.detection.protocols.lvis import LvisProtocol
from gpueval.tasks.detection.rules import LvisRules

_NOTABLE_GAP = 0.05


class LvisAnalysis(CocoAnalysis):
    def breakdowns(self) -> list[Sheet]:
        by_class, by_size = super().breakdowns()
        rows = [[*row, own] for row, own in zip(by_class.rows, self.evidence.facts["frequencies"], strict=True)]
        return [Sheet(by_class.title, [*by_class.columns, "frequency"], rows), by_size, self._by_frequency()]

    def diagnose(self) -> list[Section]:
        errors, *others = super().diagnose()
        return [errors, self._tail(), *others, self._federated()]

    def rescore(self) -> Scores:
        facts, rules = self.evidence.facts, LvisRules(kind=self.settings.kind).given(self.evidence.settings)
        scores = LvisProtocol(rules).in_own_terms(super().rescore(), self.categories, facts["frequencies"])
        cut = (
            "Fixed AP kept the best detections of each class over the whole split. The subset is scored with those, "
            "although on its own it would have room for more."
        )
        was_cut = rules.convention == "fixed" and facts["within_cap"] < facts["detections"]
        evidence = replace(self.evidence, facts=facts | {"scored": None})  # the counts are of the whole
        return replace(scores, warnings=scores.warnings + [cut] * was_cut, evidence=evidence)

    def _by_frequency(self) -> Sheet:
        """Over the classes that have objects, as the means are."""
        objects, found = self._counts(self.objects.where(~self.objects.ignored)), self._counts(self.detections)
        totals = {name: Counter[str]() for name in ("classes", "objects", "classes without detections")}
        for own, wanted, given in zip(self.evidence.facts["frequencies"], objects, found, strict=True):
            for total, count in zip(totals.values(), (wanted > 0, wanted, wanted > 0 and not given), strict=True):
                total[own] += count
        columns = {name: [total[own] for own in FREQUENCIES] for name, total in totals.items()}
        ap = [self.metrics[f"AP{own}"] for own in FREQUENCIES]
        return Sheet.of("frequency", {"frequency": list(FREQUENCIES.values()), "AP": ap, **columns})

    def _tail(self) -> Section:
        sheet, findings = self._by_frequency(), []
        if (gap := self.metrics["APf"] - self.metrics["APr"]) >= _NOTABLE_GAP:
            findings.append(f"The rare classes' AP is {gap:.3f} below that of the frequent ones.")
        if silent := sum(int(row[-1]) for row in sheet.rows):
            classes = sum(not math.isnan(self.metrics[f"AP/{name}"]) for name in self.categories)
            findings.append(f"Of the {classes:,} classes with objects, {silent:,} have no scored detection, and AP 0.")
        return Section("Rare, common and frequent classes", findings, [sheet])

    def _federated(self) -> Section:
        given, capped, scored = (self.evidence.facts[key] for key in ("detections", "within_cap", "scored"))
        if scored is None:
            return Section("What the federated labels cover")
        note = (
            f"Of {given:,} detections, {scored:,} are scored. {given - capped:,} lie beyond the cap, and "
            f"{capped - scored:,} have no area or a class that nobody looked for in their image. Those are no errors, "
            "so a confusion shows only where the wrong class was looked for."
        )
        return Section("What the federated labels cover", note=note)
