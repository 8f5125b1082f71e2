from tests.voc.conftest import scene

__all__ = ["scene"]
