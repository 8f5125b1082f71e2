from tests.tasks.detection.voc.conftest import scene

__all__ = ["scene"]
