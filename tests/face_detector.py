"""A replacement for YuNet, whose weights tests do not download: a face is a red blob of 10 to 300 pixels."""

import cv2
import numpy as np
import pytest

from bcr_core.models.detectors import faces

FACE_COLOUR = (230, 20, 20)


class RedBlobDetector:
    def setInputSize(self, size):
        self.size = size

    def detect(self, pixels):
        assert pixels.shape[1::-1] == self.size
        is_red = pixels[..., 2].astype(int) - pixels[..., 0] > 120
        boxes = cv2.connectedComponentsWithStats(is_red.astype(np.uint8))[2][1:, :4]
        rows = [[*box, *[0] * 10, 0.9] for box in boxes if 10 <= box[2] <= 300]
        return 1, np.array(rows, np.float32) if rows else None


@pytest.fixture
def face_detector(monkeypatch):
    monkeypatch.setattr(faces, "load_face_detector", RedBlobDetector)
