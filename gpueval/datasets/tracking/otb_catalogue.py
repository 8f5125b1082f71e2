"""What is known of OTB's 100 targets beyond their folders."""

from typing import NamedTuple

ATTRIBUTES = {
    "BC": "Background Clutters",
    "DEF": "Deformation",
    "FM": "Fast Motion",
    "IV": "Illumination Variation",
    "IPR": "In-Plane Rotation",
    "LR": "Low Resolution",
    "MB": "Motion Blur",
    "OCC": "Occlusion",
    "OPR": "Out-of-Plane Rotation",
    "OV": "Out-of-View",
    "SV": "Scale Variation",
}

# Name, scored frames, the subsets that hold it, and its attributes as pysot's OTB100.json lists them.
_TARGETS = """
Basketball      725  50,2013  BC DEF IV OCC OPR
Biker           142  50       FM LR MB OCC OPR OV SV
Bird1           408  50       DEF FM OV
Bird2            99  -        DEF FM IPR OCC OPR
BlurBody        334  50       DEF FM IPR MB SV
BlurCar1        742  -        FM MB
BlurCar2        585  50       FM MB SV
BlurCar3        357  -        FM MB
BlurCar4        380  -        FM MB
BlurFace        493  50       FM IPR MB
BlurOwl         631  50       FM IPR MB SV
Board           698  -        BC FM MB OPR OV SV
Bolt            350  50,2013  DEF IPR OCC OPR
Bolt2           293  -        BC DEF
Box            1161  50       BC IV IPR MB OCC OPR OV SV
Boy             602  2013     FM IPR MB OPR SV
Car1           1020  50       BC IV LR SV
Car2            913  -        BC IV
Car24          3059  -        BC IV SV
Car4            659  50,2013  IV SV
CarDark         393  50,2013  BC IV
CarScale        252  50,2013  FM IPR OCC OPR SV
ClifBar         472  50       BC FM IPR MB OCC OV SV
Coke            291  2013     FM IV IPR OCC OPR
Couple          140  50,2013  BC DEF FM OPR SV
Coupon          327  -        BC OCC
Crossing        120  2013     BC DEF SV
Crowds          347  50       BC DEF IV
Dancer          225  -        DEF IPR OPR SV
Dancer2         150  -        DEF
David           471  50,2013  DEF IV IPR MB OCC OPR SV
David2          537  2013     IPR OPR
David3          252  2013     BC DEF OCC OPR
Deer             71  50,2013  BC FM IPR MB
Diving          215  50       DEF IPR SV
Dog             127  -        DEF OPR SV
Dog1           1350  2013     IPR OPR SV
Doll           3872  2013     IV IPR OCC OPR SV
DragonBaby      113  50       FM IPR MB OCC OPR OV SV
Dudek          1145  50,2013  BC DEF FM IPR OCC OPR OV SV
FaceOcc1        892  2013     OCC
FaceOcc2        812  2013     IV IPR OCC OPR
Fish            476  2013     IV
FleetFace       707  2013     DEF FM IPR MB OPR SV
Football        362  50,2013  BC IPR OCC OPR
Football1        74  2013     BC IPR OPR
Freeman1        326  2013     IPR OPR SV
Freeman3        460  2013     IPR LR OPR SV
Freeman4        283  50,2013  IPR LR OCC OPR SV
Girl            500  50,2013  IPR OCC OPR SV
Girl2          1500  -        DEF MB OCC OPR SV
Gym             767  -        DEF IPR OPR SV
Human2         1128  -        IV MB OPR SV
Human3         1698  50       BC DEF OCC OPR SV
Human4-2        667  50       DEF IV OCC SV
Human5          713  -        DEF OCC SV
Human6          792  50       DEF FM OCC OPR OV SV
Human7          250  -        DEF FM IV MB OCC SV
Human8          128  -        DEF IV SV
Human9          305  50       DEF FM IV MB SV
Ironman         166  50,2013  BC FM IV IPR MB OCC OPR OV SV
Jogging-1       307  2013     DEF OCC OPR
Jogging-2       307  2013     DEF OCC OPR
Jump            122  50       DEF IPR MB OCC OPR SV
Jumping         313  50,2013  FM MB
KiteSurf         84  -        IV IPR OCC OPR
Lemming        1336  2013     FM IV OCC OPR OV SV
Liquor         1741  50,2013  BC FM IV MB OCC OPR OV SV
Man             134  -        IV
Matrix          100  50,2013  BC FM IV IPR OCC OPR SV
Mhyang         1490  2013     BC DEF IV OPR
MotorRolling    164  50,2013  BC FM IV IPR MB SV
MountainBike    228  2013     BC IPR OPR
Panda          1000  50       DEF IPR LR OCC OPR OV SV
RedTeam        1918  50       IPR LR OCC OPR SV
Rubik          1997  -        IPR OCC OPR SV
Shaking         365  50,2013  BC IV IPR OPR SV
Singer1         351  2013     IV OCC OPR SV
Singer2         366  50,2013  BC DEF IV IPR OPR
Skater          160  -        DEF IPR OPR SV
Skater2         435  -        DEF FM IPR OPR SV
Skating1        400  50,2013  BC DEF IV OCC OPR SV
Skating2-1      473  50       DEF FM OCC OPR SV
Skating2-2      473  50       DEF FM OCC OPR SV
Skiing           81  50,2013  DEF IV IPR LR OPR SV
Soccer          392  50,2013  BC FM IV IPR MB OCC OPR SV
Subway          175  2013     BC DEF OCC
Surfer          376  50       FM IPR LR OPR SV
Suv             945  2013     IPR OCC OV
Sylvester      1345  50,2013  IV IPR OPR
Tiger1          349  2013     DEF FM IV IPR MB OCC OPR
Tiger2          365  50,2013  DEF FM IV IPR MB OCC OPR OV
Toy             271  -        FM IPR OPR SV
Trans           124  -        DEF IV OCC SV
Trellis         569  50,2013  BC IV IPR OPR SV
Twinnings       472  -        OPR SV
Vase            271  -        FM IPR SV
Walking         412  50,2013  DEF LR OCC SV
Walking2        500  50,2013  OCC SV
Woman           597  50,2013  DEF FM IV MB OCC OPR SV
"""

# Inclusive ranges of image numbers at which the MATLAB toolkit starts no run, because the target is hidden.
_HIDDEN = {
    "Basketball": "8-27 619-628 639-659",
    "CarScale": "155-177 202-225",
    "Coke": "7-44 71-78 162-167 183-192 197-201 219-227 250-275",
    "David3": "22-31 78-91 179-193 236-244",
    "Doll": "2552-2573 2632-2643 3714-3771",
    "Dudek": "204-218 357-372 971-988 1090-1116",
    "FaceOcc1": "23-75 81-148 168-239 272-325 349-411 437-593 613-783 814-892",
    "FaceOcc2": "79-90 128-185 247-278 391-520 681-740",
    "Football": "58-65 76-84 279-305 319-362",
    "Freeman4": "7-8 16-17 25-26 34-38 42-51 61-74 81-82 102-103 116-117 126-130 142-148 156-168 181-181 184-188 "
    "205-207 239-256 268-297",
    "Girl": "421-443 451-469",
    "Ironman": "102-114 144-145 156-164",
    "Jogging-1": "61-83",
    "Jogging-2": "40-63",
    "Lemming": "299-379 427-460 552-560",
    "Liquor": "383-410 502-510 604-608 723-735 768-779 1181-1187 1236-1238 1286-1289 1318-1321 1351-1358 1502-1507 "
    "1515-1521 1606-1609",
    "Matrix": "36-40",
    "RedTeam": "1521-1527",
    "Skating1": "154-189",
    "Soccer": "93-231 350-392",
    "Subway": "37-45 52-59 92-101",
    "Suv": "28-58 189-241 506-572 669-693 768-792",
    "Tiger1": "1-5 9-15 18-29 40-46 56-66 100-113 119-128 134-155 167-186 203-218 226-241 248-255 288-314 318-322 "
    "332-354",
    "Tiger2": "72-76 80-118 124-153 165-190 196-203 207-225 233-276 285-321 325-340 346-365",
    "Walking": "81-94",
    "Walking2": "188-233 370-378",
    "Woman": "106-172 189-247 262-334 356-413 457-525 544-597",
}

FIRST_IMAGE = {"David": 300, "Tiger1": 6, "BlurCar1": 247, "BlurCar3": 3, "BlurCar4": 18}  # where it is not 1
TIGER1_ROWS, TIGER1_UNSCORED = 354, 5
ENDS_INVALID = ("Board", "Twinnings")  # some published results leave out their last row


class Target(NamedTuple):
    frames: int
    benchmarks: list[str]
    attributes: list[str]


TARGETS = {
    name: Target(
        int(frames),
        [f"otb{subset}" for subset in ["100", *subsets.split(",")] if subset != "-"],
        [ATTRIBUTES[code] for code in codes],
    )
    for name, frames, subsets, *codes in map(str.split, _TARGETS.strip().splitlines())
}


def hidden_rows(name: str) -> list[range]:
    first = FIRST_IMAGE.get(name, 1)
    pairs = (span.split("-") for span in _HIDDEN.get(name, "").split())
    return [range(max(int(low) - first, 0), int(high) - first + 1) for low, high in pairs]
