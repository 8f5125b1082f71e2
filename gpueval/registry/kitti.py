from gpueval.registry.entries import DETECTOR, Benchmark, Option, function, names

_OPTIONS = (
    Option("categories", "the classes to score, separated by commas", names),
    Option("projection", "how 3D boxes become 2D ones: exact, openpcdet, mmdet3d, second or sa-ssd"),
    Option("ground_truth", "labels in memory, in place of root", None),
)
_MODEL_OPTIONS = (
    *DETECTOR,
    Option("inputs", "what the model takes, such as points,calib", names),
    Option("voxelize", "package.module:function from a point cloud to its voxels", function),
    Option("full_cloud", "keep the points outside the camera's view", bool),
    Option("head", "decode raw anchor outputs as openpcdet, mmdet3d, second or sa-ssd does"),
    Option("anchors", "package.module:tensor with the anchors of that head", function),
)

ENTRIES = (
    Benchmark("kitti", "KITTI object detection: bbox, bev, 3d and aos", "kitti.KittiSuite", _OPTIONS, _MODEL_OPTIONS),
)
