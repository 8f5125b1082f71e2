"""The KITTI object data set: its folders, text files, sensors and in-memory annotations."""
