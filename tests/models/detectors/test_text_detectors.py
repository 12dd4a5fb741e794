import socket

from bcr_core.images.boxes import compute_coverage
from bcr_core.models.detectors import ocr
from bcr_core.models.detectors.barcodes import detect_barcodes
from tests.text_images import BARCODE_BOX, TEXT_BOX, draw_barcode, draw_text


def test_detect_text_locates_lines_and_characters_without_logging_or_network(monkeypatch, capfd, caplog):
    monkeypatch.setattr(socket, "getaddrinfo", None)
    ocr._load_engine.cache_clear()
    (line,) = ocr.detect_text(draw_text(), min_side=256)
    assert line.text.replace(" ", "") == "".join(character.text for character in line.characters) == "KX47PLM"
    assert line.confidence > 0.9 and compute_coverage([TEXT_BOX], line.box) > 0.9
    assert line.characters[0].box.x1 < line.characters[-1].box.x0
    assert ocr.detect_text(draw_text(""), min_side=256) == []
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_detect_barcodes_returns_payload_and_position():
    (barcode,) = detect_barcodes(draw_barcode("secret"))
    assert (barcode.text, barcode.confidence, compute_coverage([BARCODE_BOX], barcode.box)) == ("secret", 1, 1)
    assert detect_barcodes(draw_text()) == []
